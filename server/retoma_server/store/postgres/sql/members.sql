-- name: join
INSERT INTO retoma.members AS m (id, joined_at, expires_at, namespace, body)
VALUES ($1, retoma.now(), retoma.now() + $2, $3, $4)
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at
WHERE m.ended_at IS NULL AND m.namespace = excluded.namespace
RETURNING id

-- name: renew
UPDATE retoma.members SET expires_at = retoma.now() + $3
WHERE id = $1 AND namespace = $2 AND ended_at IS NULL
RETURNING id

-- name: leave
UPDATE retoma.members SET ended_at = retoma.now(), graceful = $2 WHERE id = $1 AND ended_at IS NULL

-- name: heartbeat
-- The final SELECT sees the table as it was before this statement, so the reaped are added to it.
-- A server that was taken for dead comes back under the same id, and is told so.
-- One whose keys no longer fit the database loses its lease, and so its work goes to others.
WITH used AS (
    UPDATE retoma.encryption_keys SET used_at = retoma.now() WHERE id = ($4::text[])[1] RETURNING id
), keys AS (
    SELECT needed,
           needed <@ $4::text[] AND (cardinality($4::text[]) = 0 OR EXISTS (SELECT FROM used)) AS fits
    FROM (SELECT ARRAY(SELECT id COLLATE "default" FROM retoma.encryption_keys) AS needed) stored
), renewed AS (
    INSERT INTO retoma.members (id, joined_at, expires_at, encryption_key)
    SELECT $1, retoma.now(), retoma.now() + $2, ($4::text[])[1] FROM keys WHERE fits
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, ended_at = NULL
), expired AS MATERIALIZED (
    SELECT id FROM retoma.members
    WHERE $3 AND id <> $1 AND ended_at IS NULL AND expires_at < retoma.now()
    FOR UPDATE SKIP LOCKED
), reaped AS (
    UPDATE retoma.members m SET ended_at = retoma.now() FROM expired WHERE m.id = expired.id
    RETURNING m.id
)
SELECT retoma.now(), m.id, m.namespace, m.joined_at, m.expires_at,
       m.ended_at IS NOT NULL OR m.id IN (SELECT id FROM reaped), m.graceful, needed, fits
FROM keys LEFT JOIN retoma.members m ON true

-- name: forget_members
DELETE FROM retoma.members WHERE id = ANY ($1::text[]) AND ended_at IS NOT NULL

-- name: member_infos
SELECT id, body FROM retoma.members WHERE id = ANY ($1::text[]) AND body IS NOT NULL

-- name: define
-- Sorted, so that workers that join together lock these rows in one order.
INSERT INTO retoma.definitions AS d (namespace, kind, name, body, triggers)
SELECT $1, * FROM unnest($2::text[], $3::text[], $4::bytea[], $5::int8[]) ORDER BY 2, 3
ON CONFLICT (namespace, kind, name) DO UPDATE SET body = excluded.body, triggers = excluded.triggers
WHERE (d.body, d.triggers) IS DISTINCT FROM (excluded.body, excluded.triggers)

-- name: definitions
SELECT namespace, kind, name, body FROM retoma.definitions

-- name: notify
SELECT pg_notify($1, $2), set_config('synchronous_commit', 'off', true)
