-- name: add_event
-- Here and below, keys, terms and lanes come twice: as they are, and as encryption hashes them.
INSERT INTO retoma.events (id, namespace, name, key, terms, body, labels, at)
SELECT $1, $2, $3, $4, $5, $6, $7, retoma.now()
WHERE NOT EXISTS (SELECT FROM retoma.events WHERE namespace = $2 AND name = $3 AND key = $8)
  AND ($9::bigint IS NULL OR $9 = (
      SELECT coalesce(sum(triggers), 0) FROM retoma.definitions
      WHERE namespace = $2 AND triggers IS NOT NULL
  ))
ON CONFLICT DO NOTHING
RETURNING at

-- name: add_event_with_reactions
-- Apart from `add_event`, so that an event which meets no trigger pays nothing for them.
WITH event AS (
    INSERT INTO retoma.events (id, namespace, name, key, terms, body, labels, at)
    SELECT $1, $2, $3, $4, $5, $6, $7, retoma.now()
    WHERE NOT EXISTS (SELECT FROM retoma.events WHERE namespace = $2 AND name = $3 AND key = $8)
      AND ($9::bigint IS NULL OR $9 = (
          SELECT coalesce(sum(triggers), 0) FROM retoma.definitions
          WHERE namespace = $2 AND triggers IS NOT NULL
      ))
    ON CONFLICT DO NOTHING
    RETURNING at
), reactions AS (
    INSERT INTO retoma.reactions (id, event, namespace, workflow, run_id, state, at, due, body)
    SELECT r.id, $1, $2, r.workflow, r.run_id, r.state, event.at, event.at + r.delay, r.body
    FROM event, unnest($10::bytea[], $11::text[], $12::text[], $13::int2[], $14::float8[], $15::bytea[])
        WITH ORDINALITY r(id, workflow, run_id, state, delay, body, place)
    ORDER BY r.place
)
SELECT at FROM event

-- name: event_by_id
SELECT id, at, body FROM retoma.events WHERE id = $1

-- name: newest_events
SELECT spread, woken, id, at, body FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY at DESC, id DESC) - octet_length(body) AS above
    FROM (
        SELECT spread, woken, id, at, body FROM retoma.events
        WHERE namespace = $1 AND name = $2 AND at <= $3 AND (at, id) < ($3, $4)
        ORDER BY at DESC, id DESC LIMIT $5
    ) page
) measured
WHERE above < $6::bigint ORDER BY at DESC, id DESC

-- name: event_by_key
SELECT spread, woken, id, at, body FROM unnest(ARRAY[$3::text, $4::text]) k(form), LATERAL (
    SELECT * FROM retoma.events WHERE namespace = $1 AND name = $2 AND key = k.form LIMIT 1
) e
LIMIT 1

-- name: overtaken_event
-- Materialised, so that only the few events not fanned out are read, not all of the name's.
WITH unspread AS MATERIALIZED (
    SELECT id, namespace, name, terms FROM retoma.events WHERE NOT spread AND at <= $4
)
SELECT 1 FROM unspread
WHERE namespace = $1 AND name = $2 AND id <> $3
  AND (terms @> $5::bigint[] OR terms @> $6::bigint[])
LIMIT 1

-- name: first_event
SELECT id, at, body FROM retoma.events e
WHERE namespace = $1 AND name = $2 AND at BETWEEN $3 AND $4
  AND NOT EXISTS (SELECT FROM retoma.receipts WHERE run = $5 AND key = $6 || encode(e.id, 'hex'))
  AND NOT EXISTS (SELECT FROM retoma.receipts WHERE run = $5 AND key = $7 || encode(e.id, 'hex'))
ORDER BY at, id LIMIT 1

-- name: first_event_with_terms
-- Materialised, or the LIMIT would tempt the planner to walk all the name's events in time order.
WITH fitting AS MATERIALIZED (
    SELECT id, at, namespace, name FROM retoma.events
    WHERE terms @> $8::bigint[] OR terms @> $9::bigint[]
)
SELECT id, at, (SELECT body FROM retoma.events WHERE id = e.id) FROM fitting e
WHERE namespace = $1 AND name = $2 AND at BETWEEN $3 AND $4
  AND NOT EXISTS (SELECT FROM retoma.receipts WHERE run = $5 AND key = $6 || encode(e.id, 'hex'))
  AND NOT EXISTS (SELECT FROM retoma.receipts WHERE run = $5 AND key = $7 || encode(e.id, 'hex'))
ORDER BY at, id LIMIT 1

-- name: event_shapes
-- A loose index scan. A lane ends with 16 hex digits, so putting '~' in their place leaps over
-- all lanes with the same paths.
WITH RECURSIVE shape(lane) AS (
    SELECT min(lane) FROM retoma.items WHERE lane > $1 AND lane < $1 || '~'
    UNION ALL
    SELECT (SELECT min(lane) FROM retoma.items
            WHERE lane > left(shape.lane, -16) || '~' AND lane < $1 || '~')
    FROM shape WHERE shape.lane IS NOT NULL
)
SELECT lane FROM shape WHERE lane IS NOT NULL

-- name: event_waits
SELECT i.* FROM unnest($1::text[]) l(name), LATERAL (
    SELECT since, run, step FROM retoma.items
    WHERE lane = l.name AND since >= $2 AND (since, run, step) > ($2, $3, $4)
    ORDER BY since, run, step LIMIT $5
) i
ORDER BY since, run, step LIMIT $5

-- name: event_fanned_out
UPDATE retoma.events SET spread = spread OR $3, woken = coalesce(woken, $2) WHERE id = $1
RETURNING woken

-- name: events_not_fanned_out
SELECT namespace, id, at, body FROM retoma.events
WHERE NOT spread AND at < $1 AND at > $2 ORDER BY at LIMIT 20

-- name: forget_events
WITH old AS MATERIALIZED (
    SELECT id FROM retoma.events e
    WHERE id < $1 AND spread
      AND (SELECT true FROM retoma.reactions WHERE event = e.id AND state = 1 LIMIT 1) IS NULL
    ORDER BY id LIMIT $2 FOR UPDATE SKIP LOCKED
), reactions AS (
    DELETE FROM retoma.reactions WHERE event = ANY (ARRAY(SELECT id FROM old))
)
DELETE FROM retoma.events e USING old WHERE e.id = old.id RETURNING 1
