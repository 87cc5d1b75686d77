-- name: take_due_limits
-- Rows are locked in the order of their keys, here and in `commit_limited`. A look that is lost in
-- a crash is made again, so it need not wait for the disk.
WITH locked AS MATERIALIZED (
    SELECT key FROM retoma.awaited_limits
    WHERE due <= (SELECT retoma.now()) AND key = ANY (ARRAY(
        SELECT key FROM retoma.awaited_limits WHERE due <= (SELECT retoma.now()) ORDER BY due LIMIT $1
    ))
    ORDER BY key FOR UPDATE
), taken AS (
    UPDATE retoma.awaited_limits SET due = retoma.now() + $2, stamp = DEFAULT
    WHERE key = ANY (ARRAY(SELECT key FROM locked))
    RETURNING key, namespace, stamp
)
SELECT key, namespace, stamp, (
    SELECT min(due) FROM retoma.awaited_limits WHERE key <> ALL (ARRAY(SELECT key FROM locked))
)
FROM set_config('synchronous_commit', 'off', true) LEFT JOIN taken ON true

-- name: put_back_limits
WITH locked AS MATERIALIZED (
    SELECT l.*, a.stamp = l.stamp AS is_current FROM (
        SELECT * FROM unnest($1::text[], $2::bigint[], $3::float8[], $4::bool[], $5::bool[])
            l(key, stamp, due, closed, unserved)
        ORDER BY key COLLATE "C"
    ) l, LATERAL (SELECT stamp FROM retoma.awaited_limits WHERE key = l.key FOR UPDATE) a
), judged AS MATERIALIZED (
    SELECT *, is_current AND due IS NULL AND NOT closed AND NOT unserved AS is_over FROM locked
), deleted AS (
    DELETE FROM retoma.awaited_limits WHERE key = ANY (ARRAY(SELECT key FROM judged WHERE is_over))
), updated AS (
    UPDATE retoma.awaited_limits a
    SET due = CASE WHEN j.is_current THEN j.due ELSE a.due END,
        closed = CASE WHEN a.due IS NULL AND NOT j.is_current THEN a.closed ELSE j.closed END,
        unserved = j.unserved OR (a.unserved AND NOT j.is_current)
    FROM judged j WHERE a.key = ANY (ARRAY[j.key]) AND NOT j.is_over
)
SELECT set_config('synchronous_commit', 'off', true)

-- name: wake_limits
WITH locked AS MATERIALIZED (
    SELECT key FROM retoma.awaited_limits WHERE unserved OR (due IS NULL AND key = ANY ($1::text[]))
    ORDER BY key FOR UPDATE
)
UPDATE retoma.awaited_limits SET due = least(due, retoma.now()), stamp = DEFAULT
WHERE key = ANY (ARRAY(SELECT key FROM locked))

-- name: permit_waiters
SELECT i.run, i.step, i.body FROM unnest($1::text[], $2::integer[]) l(name, most), LATERAL (
    SELECT run, step, since, body FROM retoma.items WHERE lane = l.name ORDER BY since LIMIT l.most
) i
ORDER BY i.since

-- name: permit_usage
SELECT k.key, coalesce(p.used, 0), p.frees_at,
       coalesce((SELECT closed FROM retoma.awaited_limits WHERE key = k.key), false),
       coalesce(p.reserved, false)
FROM unnest($1::text[]) k(key), LATERAL (
    SELECT sum(cost) AS used, min(expires_at) AS frees_at, bool_or(expires_at IS NULL AND (
        SELECT lane LIKE 'l%' FROM retoma.items WHERE run = c.run AND step = c.step
    )) AS reserved
    FROM retoma.counted_permits c WHERE key = k.key AND counts
) p

-- name: sweep_permits
WITH void AS MATERIALIZED (
    SELECT key, run, claim FROM retoma.counted_permits WHERE NOT counts FOR UPDATE SKIP LOCKED
), deleted AS (
    DELETE FROM retoma.permits p USING void v
    WHERE (p.key, p.run, p.claim) = (v.key, v.run, v.claim) RETURNING p.key
)
SELECT DISTINCT key FROM deleted
