-- An owner is a caller or, in the default file, a caller in one working folder.
ALTER TABLE cellhost_runs RENAME COLUMN caller TO owner;
ALTER TABLE cellhost_runs ADD COLUMN caller TEXT NOT NULL DEFAULT '';
-- 0 for a run whose caller gave no run_id. That column then repeats its id.
ALTER TABLE cellhost_runs ADD COLUMN is_named BIGINT NOT NULL DEFAULT 1;
ALTER TABLE cellhost_runs ADD COLUMN expires_ms BIGINT NOT NULL DEFAULT 0;
-- The size of its steps.
ALTER TABLE cellhost_runs ADD COLUMN step_bytes BIGINT NOT NULL DEFAULT 0;
-- From when a host may carry it on without a request, and as JSON what that host needs: `servers`, with
-- the digest of each by its name, and `rules`, which is true if it must have any.
ALTER TABLE cellhost_runs ADD COLUMN due_ms BIGINT;
ALTER TABLE cellhost_runs ADD COLUMN needs TEXT NOT NULL DEFAULT '';
-- How often hosts have done that since it last made progress.
ALTER TABLE cellhost_runs ADD COLUMN takeovers BIGINT NOT NULL DEFAULT 0;
-- 1 if its lease has lapsed, and its holder has been given a last moment to renew it.
ALTER TABLE cellhost_runs ADD COLUMN is_overdue BIGINT NOT NULL DEFAULT 0;
DROP INDEX cellhost_runs_by_end;
CREATE INDEX cellhost_runs_by_expiry ON cellhost_runs (expires_ms);
CREATE INDEX cellhost_runs_of_all_by_state ON cellhost_runs (state, id);
CREATE INDEX cellhost_runs_by_due ON cellhost_runs (due_ms) WHERE due_ms IS NOT NULL;

-- One row: what the ledger's handles name it by, and the key that signs them.
CREATE TABLE cellhost_identity (
    id  BYTEA NOT NULL,
    key BYTEA NOT NULL
);

-- The runs that were imported from a continuation. A row never expires, so none is imported twice.
CREATE TABLE cellhost_imports (
    run   TEXT PRIMARY KEY,
    owner TEXT NOT NULL
);
CREATE INDEX cellhost_imports_by_owner ON cellhost_imports (owner);

CREATE TABLE cellhost_sessions (
    -- A digest of its owner, its kind and its name.
    id         TEXT PRIMARY KEY,
    owner      TEXT NOT NULL,
    caller     TEXT NOT NULL,
    -- The size of its store.
    bytes      BIGINT NOT NULL,
    expires_ms BIGINT NOT NULL
);
CREATE INDEX cellhost_sessions_by_owner ON cellhost_sessions (owner);
CREATE INDEX cellhost_sessions_by_expiry ON cellhost_sessions (expires_ms);

-- A key may be of any length and hold any character, so it is found by its digest.
CREATE TABLE cellhost_store (
    session    TEXT NOT NULL REFERENCES cellhost_sessions (id) ON DELETE CASCADE,
    key_sha256 BYTEA NOT NULL,
    bytes      BIGINT NOT NULL,
    key        BYTEA NOT NULL,
    json       BYTEA NOT NULL,
    PRIMARY KEY (session, key_sha256)
);

-- The tools that a user has approved for good. `server` is a digest of the server's command or URL.
CREATE TABLE cellhost_approvals (
    caller      TEXT NOT NULL,
    server      TEXT NOT NULL,
    tool        BYTEA NOT NULL,
    server_name BYTEA NOT NULL,
    created_ms  BIGINT NOT NULL,
    PRIMARY KEY (caller, server, tool)
);
