-- name: post_question
INSERT INTO retoma.questions (id, posted_at, lane, question) VALUES ($1, retoma.now(), $2, $3)
ON CONFLICT (id) DO UPDATE SET taken = false

-- name: take_questions
UPDATE retoma.questions SET taken = true
WHERE id = ANY (ARRAY(
    SELECT id FROM retoma.questions WHERE lane = ANY ($1::text[]) AND NOT taken AND answer IS NULL
    FOR UPDATE SKIP LOCKED
))
RETURNING id, lane, question

-- name: answer_question
UPDATE retoma.questions SET answer = $2 WHERE id = $1

-- name: question_answers
SELECT id, answer FROM retoma.questions WHERE id = ANY ($1::text[]) AND answer IS NOT NULL

-- name: forget_question
DELETE FROM retoma.questions WHERE id = $1 OR posted_at < retoma.now() - $2
