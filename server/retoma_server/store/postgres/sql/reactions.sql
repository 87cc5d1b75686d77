-- name: pending_reactions
SELECT id, event, namespace, workflow, run_id, number, at, due, state, body FROM retoma.reactions
WHERE namespace = $1 AND workflow = $2 AND run_id = $3 AND state = 1
ORDER BY number LIMIT $4

-- name: soonest_reactions
SELECT due, namespace, workflow, run_id FROM retoma.reactions WHERE state = 1 ORDER BY due LIMIT $1

-- name: postpone_reactions
-- A row that is locked is being carried out or erased, and needs no new time.
WITH waiting AS MATERIALIZED (
    SELECT id FROM retoma.reactions
    WHERE namespace = $1 AND workflow = $2 AND run_id = $3 AND state = 1 AND number <= $4
    FOR UPDATE SKIP LOCKED
)
UPDATE retoma.reactions r SET due = $5 FROM waiting WHERE r.id = waiting.id

-- name: skip_reaction
UPDATE retoma.reactions SET state = 3, body = $2 WHERE id = $1 AND state = 1 RETURNING 1

-- name: reactions_of_events
SELECT id, event, namespace, workflow, run_id, number, at, due, state, body FROM retoma.reactions
WHERE event = ANY ($1::bytea[]) ORDER BY number
