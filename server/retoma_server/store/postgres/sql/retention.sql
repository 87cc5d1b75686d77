-- name: delete_run
SELECT cardinality(retoma.delete_runs(ARRAY[$1::bytea]))

-- name: leftover_history
SELECT FROM retoma.generations WHERE ended_at = '-infinity' LIMIT 1

-- name: expire_runs
SELECT retoma.expire_runs($1, $2)

-- name: trim_history
SELECT retoma.trim_history($1, $2)

-- name: expire_dedupe_keys
WITH deleted AS (
    DELETE FROM retoma.receipts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM retoma.receipts WHERE at < $1 ORDER BY at LIMIT $2 FOR UPDATE SKIP LOCKED
    ))
    RETURNING 1
)
SELECT count(*) FROM deleted
