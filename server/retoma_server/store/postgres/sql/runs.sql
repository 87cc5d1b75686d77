-- name: commit
SELECT * FROM retoma.commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)

-- name: commit_limited
SELECT * FROM retoma.commit_limited(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17
)

-- name: commit_linked
SELECT * FROM retoma.commit_linked(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19
)

-- name: commit_metered
SELECT * FROM retoma.commit_metered(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
    $22, $23
)

-- name: commit_listed
SELECT c.*, retoma.note_approvals(c.lost, $24, $25) FROM retoma.commit_metered(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
    $22, $23
) c

-- name: get_runs
SELECT run, body, labels FROM retoma.runs WHERE run = ANY ($1::bytea[])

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
-- An id with chr(31) in it has been taken over by a restart, and is not listed.
-- One short walk down the index for each status, however rare it is. Ordering by the namespace,
-- which the `ANY` keeps from being a constant, rules out a walk down the primary key instead.
-- With BETWEEN for the times, a generic plan expects one row, and so reads and sorts them all.
SELECT r.* FROM unnest($2::smallint[]) s(status), LATERAL (
    SELECT run, body, labels FROM retoma.runs
    WHERE namespace = ANY (ARRAY[$1::text]) AND status = s.status AND run >= $3 AND run < $4
      AND least(created_at - $5, $6 - created_at, -strpos(id, chr(31))) >= 0
      AND ($8 = '' OR workflow = $8)
    ORDER BY namespace DESC, run DESC LIMIT $7
) r
ORDER BY run DESC LIMIT $7

-- name: runs_by_workflow
SELECT r.* FROM unnest($2::smallint[]) s(status), LATERAL (
    SELECT run, body, labels FROM retoma.runs
    WHERE namespace = ANY (ARRAY[$1::text]) AND workflow = $8
      AND status = s.status AND run >= $3 AND run < $4
      AND least(created_at - $5, $6 - created_at, -strpos(id, chr(31))) >= 0
    ORDER BY namespace DESC, run DESC LIMIT $7
) r
ORDER BY run DESC LIMIT $7

-- name: runs_by_label
-- The label's index has no order, so it reads every run with the label, and a walk by age may read
-- every run without it. No one plan suits all labels. So the newest 2,000 runs are tried first,
-- which serves a common label, and the label's index only if they do not fill the page.
-- A limit that the planner cannot see makes it prefer the index that needs no sort.
WITH newest AS MATERIALIZED (
    SELECT r.* FROM unnest($2::smallint[]) s(status), LATERAL (
        SELECT run, id, labels FROM retoma.runs
        WHERE $8 = '' AND namespace = ANY (ARRAY[$1::text]) AND status = s.status
          AND run >= $3 AND run < $4 AND least(created_at - $5, $6 - created_at) >= 0
        ORDER BY namespace DESC, run DESC LIMIT (SELECT 2000)
    ) r
    UNION ALL
    SELECT r.* FROM unnest($2::smallint[]) s(status), LATERAL (
        SELECT run, id, labels FROM retoma.runs
        WHERE $8 <> '' AND namespace = ANY (ARRAY[$1::text]) AND workflow = $8
          AND status = s.status AND run >= $3 AND run < $4
          AND least(created_at - $5, $6 - created_at) >= 0
        ORDER BY namespace DESC, run DESC LIMIT (SELECT 2000)
    ) r
    ORDER BY run DESC LIMIT 2000
), near AS MATERIALIZED (
    SELECT run FROM newest WHERE labels @> $9::jsonb AND strpos(id, chr(31)) < 1
    ORDER BY run DESC LIMIT $7
), labelled AS MATERIALIZED (
    SELECT run, namespace, status, created_at, workflow FROM retoma.runs
    WHERE labels IS NOT NULL AND labels @> $9::jsonb AND strpos(id, chr(31)) < 1
      AND (SELECT count(*) FROM newest) = 2000 AND (SELECT count(*) FROM near) < $7
)
SELECT r.* FROM (
    SELECT run FROM near
    UNION (
        SELECT run FROM labelled
        WHERE namespace = $1 AND status = ANY ($2::smallint[]) AND run >= $3 AND run < $4
          AND created_at BETWEEN $5 AND $6 AND ($8 = '' OR workflow = $8)
        ORDER BY run DESC LIMIT $7
    )
) page, LATERAL (SELECT run, body, labels FROM retoma.runs WHERE run = page.run LIMIT 1) r
ORDER BY r.run DESC LIMIT $7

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

-- name: short_endings
-- With the array in a subquery, no plan for one size of it beats the plan that is cached.
SELECT w.run, r.body, h.number, h.body
FROM unnest((SELECT $1::bytea[])) w(run),
    LATERAL (SELECT body, closed_at FROM retoma.runs WHERE run = w.run LIMIT 1) r,
    LATERAL (SELECT * FROM retoma.history WHERE run = w.run ORDER BY number DESC LIMIT 1) h
WHERE r.closed_at IS NOT NULL AND octet_length(r.body) <= $2 AND octet_length(h.body) <= $2

-- name: short_histories
SELECT ARRAY(
    SELECT body FROM retoma.history
    WHERE run = w.run AND number >= w.first AND number < w.until AND octet_length(body) <= $5
      AND (SELECT namespace FROM retoma.runs WHERE run = w.run) = w.namespace
    ORDER BY number
)
FROM unnest($1::bytea[], $2::text[], $3::bigint[], $4::bigint[]) WITH ORDINALITY
    w(run, namespace, first, until, place)
ORDER BY place

-- name: input_chain
-- Each link is one look-up by the whole key, whatever the planner believes of the table's size.
WITH RECURSIVE chain AS (
    SELECT step, base, body FROM retoma.step_inputs WHERE run = $1 AND history = $2 AND step = $3
    UNION ALL
    SELECT link.* FROM chain, LATERAL (
        SELECT step, base, body FROM retoma.step_inputs
        WHERE run = $1 AND history = $2 AND step = chain.base LIMIT 1
    ) link
    WHERE chain.base < chain.step AND chain.base <> ALL ($4::bigint[])
)
SELECT step, body FROM chain ORDER BY step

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
WHERE o.run = ANY (ARRAY[d.run]) AND o.number BETWEEN d.number AND d.number
