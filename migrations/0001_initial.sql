-- Runs and all that belongs to one. Times are seconds since the epoch on this database's clock.
-- Columns named `body` hold protobuf messages from proto/retoma/v1; the other columns repeat
-- what rows are found by. There are no foreign keys: every write hangs on the run's version check.

CREATE TABLE retoma.runs (
    -- The execution id: 16 bytes that begin with the time, and are never used again.
    run        bytea PRIMARY KEY,
    version    bigint NOT NULL,
    created_at double precision NOT NULL,
    closed_at  double precision,
    status     smallint NOT NULL,
    -- The outcome is known: the run has ended, or its deadline has passed.
    settled    boolean NOT NULL,
    namespace  text COLLATE "C" NOT NULL,
    id         text COLLATE "C" NOT NULL,
    workflow   text COLLATE "C" NOT NULL,
    build      text COLLATE "C",
    parent     bytea,
    labels     jsonb,
    body       bytea NOT NULL,
    UNIQUE (namespace, id)
) WITH (
    -- Runs that start together step together. With room for new copies on their page, most
    -- steps' updates stay out of the indexes.
    fillfactor = 60
);

CREATE INDEX runs_by_status ON retoma.runs (namespace, status, run);
CREATE INDEX runs_by_workflow ON retoma.runs (namespace, workflow, status, run);
CREATE INDEX runs_by_end ON retoma.runs (closed_at) WHERE closed_at IS NOT NULL;
CREATE INDEX runs_by_parent ON retoma.runs (parent, run) WHERE parent IS NOT NULL;
CREATE INDEX runs_by_label ON retoma.runs USING gin (labels jsonb_path_ops) WHERE labels IS NOT NULL;
CREATE INDEX runs_by_build ON retoma.runs (namespace, build)
    WHERE build IS NOT NULL AND closed_at IS NULL;

CREATE TABLE retoma.history (
    number integer NOT NULL,
    run    bytea NOT NULL,
    body   bytea NOT NULL,
    PRIMARY KEY (run, number)
);

-- Histories that `continue_as_new` left behind: the records from 1 up to `until`.
CREATE TABLE retoma.generations (
    ended_at double precision NOT NULL,
    until    integer NOT NULL,
    run      bytea NOT NULL,
    PRIMARY KEY (run, until)
);

CREATE INDEX generations_by_end ON retoma.generations (ended_at);

-- Streams. A row holds the chunks of one commit, the last of which has the offset `until`.
CREATE TABLE retoma.chunks (
    until bigint NOT NULL,
    run   bytea NOT NULL,
    body  bytea NOT NULL,
    PRIMARY KEY (run, until)
);

-- What runs wait for: turns, activities, timers, children, hooks and attached callers.
CREATE TABLE retoma.items (
    step     bigint NOT NULL,
    claim    bigint NOT NULL,
    since    double precision NOT NULL,
    due      double precision,
    -- Until then, one server is handing this queued item out and the others leave it alone.
    reserved double precision,
    run      bytea NOT NULL,
    lane     text COLLATE "C",
    worker   text COLLATE "C",
    body     bytea NOT NULL,
    input    bytea,
    PRIMARY KEY (run, step)
) WITH (
    -- Rows live for milliseconds beside others that wait for days, so vacuum by count, not share.
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);

CREATE INDEX items_by_due ON retoma.items (due) WHERE due IS NOT NULL;
CREATE INDEX items_by_lane ON retoma.items (lane, since) WHERE lane IS NOT NULL;
CREATE INDEX items_by_worker ON retoma.items (worker) WHERE worker IS NOT NULL;

CREATE TABLE retoma.inbox (
    number bigint NOT NULL,
    run    bytea NOT NULL,
    body   bytea NOT NULL,
    PRIMARY KEY (run, number)
) WITH (vacuum_truncate = false);

CREATE TABLE retoma.outbox (
    number  bigint NOT NULL,
    sent_at double precision NOT NULL,
    run     bytea NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (run, number)
) WITH (vacuum_truncate = false);

CREATE INDEX outbox_by_age ON retoma.outbox (sent_at);

-- The request ids and keys that a run has seen.
CREATE TABLE retoma.receipts (
    at  double precision NOT NULL,
    run bytea NOT NULL,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (run, key)
);

-- The latest owner of each hook token. A closed hook stays, to tell late answers what happened.
CREATE TABLE retoma.hooks (
    step      bigint NOT NULL,
    run       bytea NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    token     text COLLATE "C" NOT NULL,
    -- Null while the hook is open.
    ending    text,
    PRIMARY KEY (namespace, token)
);

CREATE INDEX hooks_by_run ON retoma.hooks (run);

-- Workers and servers, each under a lease.
CREATE TABLE retoma.members (
    id         text COLLATE "C" PRIMARY KEY,
    joined_at  double precision NOT NULL,
    expires_at double precision NOT NULL,
    -- Set once the lease is over for good. The row stays a while, until its work is handed on.
    ended_at   double precision,
    -- It said goodbye, so what it still holds never started.
    graceful   boolean NOT NULL DEFAULT false,
    -- Both null for a server.
    namespace  text COLLATE "C",
    body       bytea
) WITH (fillfactor = 50);

-- What workers have registered, kept after they are gone. The latest worker to join wins.
CREATE TABLE retoma.definitions (
    namespace text COLLATE "C" NOT NULL,
    kind      text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    body      bytea NOT NULL,
    PRIMARY KEY (namespace, kind, name)
);

CREATE FUNCTION retoma.now() RETURNS double precision LANGUAGE sql VOLATILE
RETURN date_part('epoch', clock_timestamp());
