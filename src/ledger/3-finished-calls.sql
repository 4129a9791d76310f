-- The calls that a named session's failed scripts have finished, as JSON. Scripts that overlap leave a row each.
CREATE TABLE cellhost_finished_calls (
    session    TEXT NOT NULL REFERENCES cellhost_sessions (id) ON DELETE CASCADE,
    created_ms BIGINT NOT NULL,
    bytes      BIGINT NOT NULL,
    json       BYTEA NOT NULL
);
CREATE INDEX cellhost_finished_calls_by_session ON cellhost_finished_calls (session);
