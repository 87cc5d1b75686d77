CREATE TABLE retoma.events (
    at        double precision NOT NULL,
    -- False until every wait that the event fits has been woken.
    spread    boolean NOT NULL DEFAULT false,
    -- Begins with the time, as an execution id does.
    id        bytea PRIMARY KEY,
    namespace text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    key       text COLLATE "C",
    -- A hash of each field that a wait can match.
    terms     bigint[] NOT NULL,
    body      bytea NOT NULL
);

CREATE UNIQUE INDEX events_by_key ON retoma.events (namespace, name, key) WHERE key IS NOT NULL;
CREATE INDEX events_by_time ON retoma.events (namespace, name, at);
CREATE INDEX events_by_term ON retoma.events USING gin (terms) WITH (fastupdate = off);
CREATE INDEX events_unspread ON retoma.events (at) WHERE NOT spread;

-- What attempts were granted under concurrency and rate limits.
CREATE TABLE retoma.permits (
    claim      bigint NOT NULL,
    step       bigint NOT NULL,
    cost       double precision NOT NULL,
    -- Null for a concurrency slot.
    expires_at double precision,
    run        bytea NOT NULL,
    key        text COLLATE "C" NOT NULL,
    PRIMARY KEY (run, claim, key)
);

CREATE INDEX permits_by_key ON retoma.permits (key);

-- Nothing releases a slot. It stops counting when its attempt is over, however that came about.
CREATE FUNCTION retoma.is_void(permit retoma.permits) RETURNS boolean LANGUAGE sql VOLATILE
RETURN CASE
    WHEN permit.expires_at IS NOT NULL THEN permit.expires_at <= retoma.now()
    ELSE NOT EXISTS (
        SELECT FROM retoma.items i
        WHERE i.run = permit.run AND i.step = permit.step AND i.claim = permit.claim
          AND (i.worker IS NOT NULL OR i.lane IS NOT NULL)
    )
END;
