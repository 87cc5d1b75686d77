-- name: reply_by_key
-- A key that has expired may have been used again. Only the index on keys has this order.
SELECT number, body FROM (
    SELECT number, body FROM retoma.replies WHERE run = $1 AND key = ANY ($2::text[]) ORDER BY key OFFSET 0
) found
ORDER BY number DESC LIMIT 1

-- name: replies_by_number
SELECT w.run, w.number, found.body
FROM unnest($1::bytea[], $2::bigint[]) w(run, number) LEFT JOIN LATERAL (
    SELECT body FROM retoma.replies WHERE run = w.run AND number = w.number LIMIT 1
) found ON true
WHERE found.body IS NOT NULL OR (SELECT true FROM retoma.runs WHERE run = w.run) IS NULL
