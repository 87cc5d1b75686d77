CREATE TABLE retoma.schedules (
    -- When it next fires, or when a firing that its server left is taken over. Null while paused.
    due       double precision,
    -- Every write is conditional on it.
    version   bytea NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    id        text COLLATE "C" NOT NULL,
    body      bytea NOT NULL,
    PRIMARY KEY (namespace, id)
);

CREATE INDEX schedules_by_due ON retoma.schedules (due) WHERE due IS NOT NULL;
