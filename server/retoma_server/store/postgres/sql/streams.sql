-- name: chunks
SELECT until, body FROM (
    SELECT until, body, sum(octet_length(body)) OVER (ORDER BY until) - octet_length(body) AS before
    FROM retoma.chunks WHERE run = $1 AND until > $2 ORDER BY until LIMIT $3
) page
WHERE before < $4 ORDER BY until

-- name: chunk_ends
SELECT w.run, last.until FROM unnest($1::bytea[]) w(run), LATERAL (
    SELECT until FROM retoma.chunks WHERE run = w.run ORDER BY until DESC LIMIT 1
) last
