-- The hosts that run turns. A host holds its turns for as long as it renews this lease.
CREATE TABLE cellhost_hosts (
    id             TEXT PRIMARY KEY,
    lease_until_ms BIGINT NOT NULL
);

-- In all these tables, an owner is a digest of a caller's name.
CREATE TABLE cellhost_conversations (
    -- A digest of its caller's name and its key.
    id         TEXT PRIMARY KEY,
    -- If it was imported with only that digest, these two are empty until a request names it.
    owner      TEXT NOT NULL,
    name       BYTEA NOT NULL,
    thread     TEXT NOT NULL,
    record     BYTEA NOT NULL,
    -- It grows with each turn, so a host can tell that the thread which it has loaded is behind.
    revision   BIGINT NOT NULL,
    -- The size of its history and of its turns that have ended.
    bytes      BIGINT NOT NULL,
    -- The path of Codex's home on the host that last changed it, and the expiry that this host gave it.
    home       TEXT NOT NULL,
    expires_ms BIGINT,
    created_ms BIGINT NOT NULL,
    updated_ms BIGINT NOT NULL
);
CREATE INDEX cellhost_conversations_by_owner ON cellhost_conversations (owner, created_ms, id);
CREATE INDEX cellhost_conversations_by_home ON cellhost_conversations (home, updated_ms);
CREATE INDEX cellhost_conversations_by_expiry ON cellhost_conversations (expires_ms) WHERE expires_ms IS NOT NULL;

-- The parts of Codex's history file. `start` is a part's place in that file.
CREATE TABLE cellhost_history (
    conversation TEXT NOT NULL REFERENCES cellhost_conversations (id) ON DELETE CASCADE ON UPDATE CASCADE,
    start        BIGINT NOT NULL,
    packed       BYTEA NOT NULL,
    PRIMARY KEY (conversation, start)
);

-- A conversation's thread, and any copy of it that a host has begun to write. `path` is within Codex's home.
CREATE TABLE cellhost_threads (
    conversation TEXT NOT NULL REFERENCES cellhost_conversations (id) ON DELETE CASCADE ON UPDATE CASCADE,
    thread       TEXT NOT NULL,
    path         TEXT NOT NULL,
    PRIMARY KEY (conversation, thread)
);

-- The threads that every host must unload or, if there is no revision, delete.
CREATE TABLE cellhost_notices (
    number       BIGINT PRIMARY KEY,
    conversation TEXT NOT NULL,
    thread       TEXT NOT NULL,
    path         TEXT NOT NULL,
    revision     BIGINT,
    expires_ms   BIGINT NOT NULL
);
CREATE INDEX cellhost_notices_by_expiry ON cellhost_notices (expires_ms);

CREATE TABLE cellhost_turns (
    -- A turn's id is not unique, because a fork has copies of its source's turns.
    serial       TEXT PRIMARY KEY,
    id           TEXT NOT NULL,
    owner        TEXT NOT NULL,
    caller       TEXT NOT NULL,
    -- Empty for a turn without a conversation.
    conversation TEXT NOT NULL,
    number       BIGINT NOT NULL,
    -- 0 for a compaction, and for a turn that Codex began by itself.
    is_asked     BIGINT NOT NULL,
    was_queued   BIGINT NOT NULL,
    host         TEXT NOT NULL,
    saves        BIGINT NOT NULL,
    -- The sequence number of its latest saved event, and the ids of the questions that were open then.
    last_event   BIGINT NOT NULL,
    questions    BYTEA NOT NULL,
    -- A script's call that may have been sent, though the saved events lack it.
    next_call    BYTEA,
    -- Not set while it is queued, or if it ended before Codex got it.
    began_ms     BIGINT,
    ended_ms     BIGINT,
    -- How long it is kept after its end. Without this, it lasts as long as its conversation.
    kept_ms      BIGINT,
    expires_ms   BIGINT,
    bytes        BIGINT NOT NULL
);
CREATE INDEX cellhost_turns_by_conversation ON cellhost_turns (conversation, number);
CREATE INDEX cellhost_turns_unfinished ON cellhost_turns (conversation) WHERE ended_ms IS NULL;
CREATE INDEX cellhost_turns_by_expiry ON cellhost_turns (expires_ms) WHERE expires_ms IS NOT NULL;
CREATE INDEX cellhost_turns_expiring_by_owner ON cellhost_turns (owner) WHERE expires_ms IS NOT NULL;

-- The large parts of a turn, which its saves would otherwise write again and again.
CREATE TABLE cellhost_turn_texts (
    turn    TEXT PRIMARY KEY REFERENCES cellhost_turns (serial) ON DELETE CASCADE,
    prompt  BYTEA NOT NULL,
    -- Set while it is queued, if another host could run it.
    request BYTEA NOT NULL,
    ending  BYTEA NOT NULL
);

-- The turn that each request has started or steered.
CREATE TABLE cellhost_requests (
    id           TEXT PRIMARY KEY,
    turn         TEXT NOT NULL REFERENCES cellhost_turns (serial) ON DELETE CASCADE,
    -- Empty if it is not known.
    input_sha256 TEXT NOT NULL,
    -- 1 if nothing ran, so that the request may be sent again.
    is_free      BIGINT NOT NULL
);
CREATE INDEX cellhost_requests_by_turn ON cellhost_requests (turn);

CREATE TABLE cellhost_events (
    turn        TEXT NOT NULL REFERENCES cellhost_turns (serial) ON DELETE CASCADE,
    first_event BIGINT NOT NULL,
    last_event  BIGINT NOT NULL,
    packed      BYTEA NOT NULL,
    PRIMARY KEY (turn, last_event)
);

-- What other hosts have sent to a turn that has not ended.
CREATE TABLE cellhost_messages (
    id      TEXT PRIMARY KEY,
    turn    TEXT NOT NULL REFERENCES cellhost_turns (serial) ON DELETE CASCADE,
    sent_ms BIGINT NOT NULL,
    reply   BYTEA,
    message BYTEA NOT NULL
);
CREATE INDEX cellhost_messages_by_turn ON cellhost_messages (turn);
CREATE INDEX cellhost_messages_unanswered ON cellhost_messages (turn) WHERE reply IS NULL;

-- The tokens that each caller with a budget has used since a time, in seconds since 1970.
CREATE TABLE cellhost_tokens (
    owner TEXT PRIMARY KEY,
    since BIGINT NOT NULL,
    used  BIGINT NOT NULL
);
