-- name: permit_waiters
-- A loose index scan over the permit lanes, whose names begin with 'g', and then each one's head.
WITH RECURSIVE gate(lane) AS (
    SELECT min(lane) FROM retoma.items WHERE lane > greatest($1 COLLATE "C", 'g') AND lane < 'h'
    UNION ALL
    SELECT (SELECT min(lane) FROM retoma.items WHERE lane > gate.lane AND lane < 'h')
    FROM gate WHERE gate.lane IS NOT NULL
)
SELECT i.run, i.body FROM (SELECT lane FROM gate WHERE lane IS NOT NULL LIMIT $2) g, LATERAL (
    SELECT run, body FROM retoma.items WHERE lane = g.lane ORDER BY since LIMIT $3
) i

-- name: lock_permits
-- A frozen server must not keep the lock, and with it every limit, for long.
SELECT set_config('idle_in_transaction_session_timeout', '5s', true),
       pg_advisory_xact_lock(hashtext('retoma.permits'))

-- name: void_permits
DELETE FROM retoma.permits p WHERE key = ANY ($1::text[]) AND retoma.is_void(p)

-- name: sweep_permits
WITH void AS MATERIALIZED (
    SELECT key, run, claim FROM retoma.permits p WHERE retoma.is_void(p) FOR UPDATE SKIP LOCKED
)
DELETE FROM retoma.permits p USING void v WHERE (p.key, p.run, p.claim) = (v.key, v.run, v.claim)

-- name: permit_usage
SELECT key, sum(cost), min(expires_at) FROM retoma.permits WHERE key = ANY ($1::text[]) GROUP BY key

-- name: permits_held
SELECT key, run, claim, retoma.now() FROM (SELECT) one LEFT JOIN (
    SELECT p.* FROM unnest($1::bytea[], $2::bigint[]) w(run, claim)
    JOIN retoma.permits p USING (run, claim)
) held ON true

-- name: add_permits
INSERT INTO retoma.permits (key, run, claim, step, cost, expires_at)
SELECT * FROM unnest($1::text[], $2::bytea[], $3::bigint[], $4::bigint[], $5::float8[], $6::float8[])
ON CONFLICT DO NOTHING
