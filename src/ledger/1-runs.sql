-- One row for each durable run. A time is in milliseconds since 1970.
CREATE TABLE cellhost_runs (
    id             TEXT PRIMARY KEY,
    caller         TEXT NOT NULL,
    run_id         TEXT NOT NULL,
    source_sha256  TEXT NOT NULL,
    state          TEXT NOT NULL,
    created_ms     BIGINT NOT NULL,
    updated_ms     BIGINT NOT NULL,
    ended_ms       BIGINT,
    lease          TEXT NOT NULL,
    lease_until_ms BIGINT NOT NULL,
    steps          BIGINT NOT NULL,
    brief          BYTEA NOT NULL,
    standing       BYTEA NOT NULL,
    UNIQUE (caller, run_id)
);
CREATE INDEX cellhost_runs_by_state ON cellhost_runs (caller, state, run_id);
CREATE INDEX cellhost_runs_by_end ON cellhost_runs (ended_ms);

-- What each commit added to a run that has not ended.
CREATE TABLE cellhost_steps (
    run     TEXT NOT NULL REFERENCES cellhost_runs (id) ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    records BYTEA NOT NULL,
    output  BYTEA NOT NULL,
    PRIMARY KEY (run, number)
);
