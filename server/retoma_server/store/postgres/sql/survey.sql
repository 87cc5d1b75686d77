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
