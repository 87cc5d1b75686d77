-- name: lock_encryption_keys
LOCK TABLE retoma.encryption_keys IN EXCLUSIVE MODE

-- name: encryption_keys
SELECT id, body FROM retoma.encryption_keys

-- name: add_encryption_key
INSERT INTO retoma.encryption_keys (id, body) VALUES ($1, $2) ON CONFLICT DO NOTHING

-- name: servers_with_other_keys
SELECT id, encryption_key, expires_at FROM retoma.members
WHERE namespace IS NULL AND ended_at IS NULL AND expires_at > retoma.now()
  AND encryption_key IS DISTINCT FROM $1

-- name: retire_encryption_keys
DELETE FROM retoma.encryption_keys WHERE id <> $1 AND used_at < $2

-- name: now
SELECT retoma.now()

-- name: table_sizes
SELECT relname::text, greatest(reltuples, 0)::bigint FROM pg_class
WHERE relnamespace = 'retoma'::regnamespace AND relkind = 'r'
