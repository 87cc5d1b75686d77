-- name: in_lane
-- The index gives the order by `since`; only items that share one are sorted.
SELECT i.run, r.body, r.labels, i.body FROM (
    SELECT since, run, step, body FROM retoma.items
    WHERE lane = $1 AND since >= $2 AND (since, run, step) >= ($2, $3, $4)
    ORDER BY since, run, step LIMIT $5
) i, LATERAL (SELECT body, labels FROM retoma.runs WHERE run = i.run LIMIT 1) r
ORDER BY i.since, i.run, i.step

-- name: in_lane_of_run
-- The `||` keeps the planner off the lane's index: the run's items are read, not the whole lane.
SELECT r.run, r.body, r.labels, i.body FROM retoma.items i, retoma.runs r
WHERE r.run = $6 AND i.run = $6 AND i.lane || '' = $1 AND (i.since, i.run, i.step) >= ($2, $3, $4)
ORDER BY i.since, i.step LIMIT $5

-- name: backlogs
-- A loose index scan: one descent finds each next lane and its oldest item, however long it is.
WITH RECURSIVE found AS (
    (SELECT lane, since, 1 AS number FROM retoma.items WHERE lane >= $1 ORDER BY lane, since LIMIT 1)
    UNION ALL
    SELECT n.lane, n.since, f.number + 1 FROM found f, LATERAL (
        SELECT lane, since FROM retoma.items WHERE lane > f.lane ORDER BY lane, since LIMIT 1
    ) n
    WHERE f.number < $2 AND starts_with(f.lane, $1)
)
SELECT lane, (
    SELECT count(*) FROM (SELECT FROM retoma.items WHERE lane = f.lane ORDER BY since LIMIT $3) few
), since
FROM found f WHERE starts_with(lane, $1) ORDER BY number

-- name: holdings
SELECT id, (SELECT count(*) FROM (SELECT FROM retoma.items WHERE worker = m.id LIMIT $2) few)
FROM unnest($1::text[]) m(id)

-- name: pinned_runs
SELECT build, open_runs, (SELECT id FROM retoma.runs WHERE run = decode(oldest, 'hex')) FROM (
    SELECT build, count(*) AS open_runs, min(encode(run, 'hex') COLLATE "C") AS oldest
    FROM retoma.runs WHERE namespace = $1 AND build IS NOT NULL AND closed_at IS NULL
    GROUP BY build
) pinned

-- name: oldest_transaction
-- Other roles' sessions show their times only to a member of pg_read_all_stats.
SELECT coalesce(date_part('epoch', clock_timestamp() - min(xact_start)), 0)
FROM pg_stat_activity
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
  AND (datname = current_database() OR backend_xid IS NOT NULL)
