-- name: add_token
INSERT INTO retoma.tokens (digest, namespace, name, role, created_at)
VALUES ($1, $2, $3, $4, retoma.now()) ON CONFLICT DO NOTHING
RETURNING name

-- name: find_token
SELECT namespace, name, role, created_at, revoked_at FROM retoma.tokens WHERE digest = $1

-- name: all_tokens
SELECT namespace, name, role, created_at, revoked_at FROM retoma.tokens
ORDER BY namespace, name, created_at

-- name: revoke_token
UPDATE retoma.tokens SET revoked_at = retoma.now()
WHERE namespace = $1 AND name = $2 AND revoked_at IS NULL AND digest <> $3
RETURNING name
