-- Queries on their way to a worker that polls another server. Rows live for milliseconds, and their
-- askers repeat them, so they need not survive a crash.
CREATE UNLOGGED TABLE retoma.questions (
    posted_at double precision NOT NULL,
    taken     boolean NOT NULL DEFAULT false,
    id        text COLLATE "C" PRIMARY KEY,
    lane      text COLLATE "C" NOT NULL,
    question  bytea NOT NULL,
    answer    bytea
) WITH (vacuum_truncate = false);
