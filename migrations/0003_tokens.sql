-- A revoked token stays, so that its secret can never be bootstrapped again.
CREATE TABLE retoma.tokens (
    -- SHA-256 of the secret.
    digest     bytea PRIMARY KEY,
    created_at double precision NOT NULL,
    revoked_at double precision,
    namespace  text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    role       text NOT NULL
);

CREATE UNIQUE INDEX tokens_by_name ON retoma.tokens (namespace, name) WHERE revoked_at IS NULL;
