-- name: commit
SELECT * FROM retoma.commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)

-- name: load
SELECT * FROM retoma.load($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)

-- name: queued
SELECT * FROM retoma.queued($1, $2, $3, $4)

-- name: find_run
-- Only the unique index has this order. To a new table's planner, any on the namespace looks as good.
SELECT run, workflow FROM (
    SELECT namespace, id, run, workflow FROM retoma.runs
    WHERE (namespace, id) >= ($1, $2) ORDER BY namespace, id LIMIT 1
) first
WHERE namespace = $1 AND id = $2

-- name: get_run
SELECT run, body, labels FROM retoma.runs WHERE run = $1

-- name: runs_by_status
-- One short walk down the index for each status, however rare it is. Ordering by the namespace,
-- which the `ANY` keeps from being a constant, rules out a walk down the primary key instead.
SELECT r.* FROM unnest($2::smallint[]) s(status), LATERAL (
    SELECT run, body, labels FROM retoma.runs
    WHERE namespace = ANY (ARRAY[$1::text]) AND status = s.status AND run >= $3 AND run < $4
      AND created_at BETWEEN $5 AND $6 AND ($8 = '' OR workflow = $8)
    ORDER BY namespace DESC, run DESC LIMIT $7
) r
ORDER BY run DESC LIMIT $7

-- name: runs_by_workflow
SELECT run, body, labels FROM retoma.runs
WHERE namespace = ANY (ARRAY[$1::text]) AND status = ANY ($2::smallint[]) AND run >= $3 AND run < $4
  AND created_at BETWEEN $5 AND $6 AND workflow = $8
ORDER BY namespace DESC, run DESC LIMIT $7

-- name: runs_by_label
SELECT run, body, labels FROM retoma.runs
WHERE namespace = $1 AND status = ANY ($2::smallint[]) AND run >= $3 AND run < $4
  AND created_at BETWEEN $5 AND $6 AND ($8 = '' OR workflow = $8)
  AND labels IS NOT NULL AND labels @> $9::jsonb
ORDER BY run DESC LIMIT $7

-- name: runs_by_parent
SELECT run, body, labels FROM retoma.runs
WHERE namespace = $1 AND status = ANY ($2::smallint[]) AND run >= $3 AND run < $4
  AND created_at BETWEEN $5 AND $6 AND ($8 = '' OR workflow = $8)
  AND coalesce(labels, '{}') @> $9::jsonb AND parent = $10
ORDER BY run DESC LIMIT $7

-- name: history
-- The sizes come from the rows' headers, so bodies past the page are never read.
SELECT body FROM (
    SELECT number, body, sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS before,
           row_number() OVER (ORDER BY number) AS place
    FROM retoma.history WHERE run = $1 AND number >= $2 AND number < $3
) page
-- A page stops where retention has left a gap.
WHERE before < $4 AND number = $2 + place - 1 ORDER BY number

-- name: unsettled
SELECT run FROM unnest($1::bytea[]) w(run)
WHERE (SELECT NOT settled FROM retoma.runs WHERE run = w.run)

-- name: blocked
SELECT run FROM retoma.runs WHERE namespace = $1 AND status = 2 AND workflow = ANY ($2::text[])
LIMIT 10000

-- name: hook
SELECT run, step, ending FROM retoma.hooks WHERE namespace = $1 AND token = $2

-- name: due
SELECT due, run, step FROM retoma.items WHERE due >= $1 AND due < $2 ORDER BY due LIMIT $3

-- name: held_by
SELECT run, step, claim, since FROM retoma.items WHERE worker = $1

-- name: undelivered
SELECT run, number, body FROM retoma.outbox
WHERE run = ANY (ARRAY(SELECT run FROM retoma.outbox WHERE sent_at < $1 ORDER BY sent_at LIMIT 500))
ORDER BY run, number

-- name: delivered
DELETE FROM retoma.outbox o USING unnest($1::bytea[], $2::bigint[]) d(run, number)
WHERE o.run = ANY (ARRAY[d.run]) AND o.number = ANY (ARRAY[d.number])
