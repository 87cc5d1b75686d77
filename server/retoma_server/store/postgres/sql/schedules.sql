-- name: get_schedule
SELECT namespace, id, version, due, body FROM retoma.schedules WHERE namespace = $1 AND id = $2

-- name: add_schedule
INSERT INTO retoma.schedules (namespace, id, version, due, body) VALUES ($1, $2, $3, $4, $5)
ON CONFLICT DO NOTHING
RETURNING 1

-- name: replace_schedule
UPDATE retoma.schedules SET version = $3, due = $4, body = $5
WHERE namespace = $1 AND id = $2 AND version = $6
RETURNING 1

-- name: delete_schedule
DELETE FROM retoma.schedules WHERE namespace = $1 AND id = $2 RETURNING 1

-- name: page_of_schedules
SELECT namespace, id, version, due, body FROM retoma.schedules
WHERE namespace = $1 AND id > $2 ORDER BY id LIMIT $3

-- name: soonest_schedules
SELECT due, namespace, id FROM retoma.schedules WHERE due IS NOT NULL ORDER BY due LIMIT $1
