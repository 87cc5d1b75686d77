-- The hot statements are functions so that their plans are cached behind a connection pooler too,
-- and can be pinned: these tables start empty and grow fast, and a plan made for an empty table
-- would scan the full one. For the same reason joins say `= ANY (ARRAY[x])` or use LATERAL: given a
-- plain `=`, the planner walks the whole index of a table that was empty when last analysed.
-- A second column says BETWEEN, since the planner may check a second `= ANY` row by row.

-- The rows of a commit. Arrays of these cost the driver a fifth of what an array for each column does.
CREATE TYPE retoma.new_run AS (
    run bytea, version bigint, created_at float8, closed_at float8, status smallint, settled boolean,
    namespace text, id text, workflow text, parent bytea, labels text, body bytea, build text
);
CREATE TYPE retoma.changed_run AS (
    run bytea, expected bigint, version bigint, closed_at float8, status smallint, settled boolean,
    build text, body bytea
);
CREATE TYPE retoma.new_item AS (
    run bytea, step bigint, claim bigint, since float8, due float8, lane text, worker text,
    body bytea, input bytea
);
CREATE TYPE retoma.new_hook AS (run bytea, step bigint, namespace text, token text, ending text);
CREATE TYPE retoma.new_receipt AS (run bytea, key text);
CREATE TYPE retoma.run_number AS (run bytea, number bigint);
CREATE TYPE retoma.run_row AS (run bytea, number bigint, body bytea);
CREATE TYPE retoma.run_span AS (run bytea, after bigint, until bigint);

-- Commits a batch of decisions. An array with no rows is null. A run whose version has moved, or
-- whose id is in use, is `lost`: none of its rows is written, and the others go ahead.
CREATE FUNCTION retoma.commit(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],

    OUT lost bytea[], OUT taken_run bytea[], OUT taken_token text[], OUT taken_by text[],
    OUT now float8
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    written bigint;
BEGIN
    lost := '{}';
    now := retoma.now();

    IF new_hooks IS NOT NULL THEN
        SELECT array_agg(h.run), array_agg(h.token), array_agg(coalesce(r.id, ''))
        INTO taken_run, taken_token, taken_by
        FROM unnest(new_hooks) h
        JOIN retoma.hooks owner USING (namespace, token)
        LEFT JOIN retoma.runs r ON r.run = owner.run
        WHERE h.ending IS NULL AND owner.ending IS NULL AND owner.run <> h.run;
        lost := coalesce(taken_run, '{}');
    END IF;

    -- The caller sorts these by run, and the nested loop locks them in that order. A version is
    -- never reused, so a run that has the new one was written here.
    IF changed_runs IS NOT NULL THEN
        UPDATE retoma.runs r
        SET version = c.version, closed_at = c.closed_at, status = c.status, settled = c.settled,
            build = c.build, body = c.body
        FROM unnest(changed_runs) c
        WHERE r.run = c.run AND r.version = c.expected AND c.run <> ALL (lost);
        GET DIAGNOSTICS written = ROW_COUNT;
        IF written < cardinality(changed_runs) THEN
            read_runs := read_runs
                || ARRAY(SELECT (run, version)::retoma.run_number FROM unnest(changed_runs));
        END IF;
    END IF;

    IF new_runs IS NOT NULL THEN
        INSERT INTO retoma.runs (run, version, created_at, closed_at, status, settled,
                                 namespace, id, workflow, parent, labels, body, build)
        SELECT run, version, created_at, closed_at, status, settled,
               namespace, id, workflow, parent, labels::jsonb, body, build
        FROM unnest(new_runs) WHERE run <> ALL (lost)
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS written = ROW_COUNT;
        IF written < cardinality(new_runs) THEN
            read_runs := read_runs
                || ARRAY(SELECT (run, version)::retoma.run_number FROM unnest(new_runs));
        END IF;
    END IF;

    -- A refusal or a duplicate writes nothing, but must not rest on a stale cache.
    IF read_runs IS NOT NULL THEN
        lost := lost || ARRAY(
            SELECT c.run FROM unnest(read_runs) c
            WHERE c.number IS DISTINCT FROM (SELECT version FROM retoma.runs WHERE run = c.run)
        );
    END IF;

    IF new_records IS NOT NULL THEN
        INSERT INTO retoma.history (run, number, body)
        SELECT * FROM unnest(new_records) WHERE run <> ALL (lost);
    END IF;

    IF new_chunks IS NOT NULL THEN
        INSERT INTO retoma.chunks (run, until, body)
        SELECT * FROM unnest(new_chunks) WHERE run <> ALL (lost);
    END IF;

    IF dropped_items IS NOT NULL THEN
        DELETE FROM retoma.items i USING unnest(dropped_items) d
        WHERE i.run = ANY (ARRAY[d.run]) AND i.step BETWEEN d.number AND d.number
          AND d.run <> ALL (lost);
    END IF;

    IF new_items IS NOT NULL THEN
        INSERT INTO retoma.items AS i (run, step, claim, since, due, lane, worker, body, input)
        SELECT * FROM unnest(new_items) WHERE run <> ALL (lost)
        ON CONFLICT (run, step) DO UPDATE
        SET claim = excluded.claim, since = excluded.since, due = excluded.due, reserved = NULL,
            lane = excluded.lane, worker = excluded.worker, body = excluded.body,
            input = coalesce(excluded.input, i.input);
    END IF;

    IF consumed IS NOT NULL THEN
        DELETE FROM retoma.inbox i USING unnest(consumed) c
        WHERE i.run = ANY (ARRAY[c.run]) AND i.number > c.after AND i.number <= c.until
          AND c.run <> ALL (lost);
    END IF;

    IF new_inputs IS NOT NULL THEN
        INSERT INTO retoma.inbox (run, number, body)
        SELECT * FROM unnest(new_inputs) WHERE run <> ALL (lost);
    END IF;

    IF new_messages IS NOT NULL THEN
        INSERT INTO retoma.outbox (run, number, body, sent_at)
        SELECT *, now FROM unnest(new_messages) WHERE run <> ALL (lost);
    END IF;

    IF new_receipts IS NOT NULL THEN
        INSERT INTO retoma.receipts (run, key, at)
        SELECT *, now FROM unnest(new_receipts) WHERE run <> ALL (lost);
    END IF;

    IF new_hooks IS NOT NULL THEN
        -- Two runs that race for a token both pass the check above. The second then breaks the
        -- primary key, and finds the token taken when it is retried alone.
        DELETE FROM retoma.hooks owner USING unnest(new_hooks) h
        WHERE (owner.namespace, owner.token) = (h.namespace, h.token)
          AND (owner.ending IS NOT NULL OR owner.run = h.run) AND h.run <> ALL (lost);
        INSERT INTO retoma.hooks (run, step, namespace, token, ending)
        SELECT * FROM unnest(new_hooks) WHERE ending IS NULL AND run <> ALL (lost);
        INSERT INTO retoma.hooks (run, step, namespace, token, ending)
        SELECT * FROM unnest(new_hooks) WHERE ending IS NOT NULL AND run <> ALL (lost)
        ON CONFLICT DO NOTHING;
    END IF;

    IF new_generations IS NOT NULL THEN
        INSERT INTO retoma.generations (run, until, ended_at)
        SELECT *, now FROM unnest(new_generations) WHERE run <> ALL (lost);
    END IF;
END
$$;

-- Reads runs for the cache, all from one snapshot: the header, and only the rows that are needed.
-- `part` is h (header), i (item), n (inbox), o (outbox) or r (receipt).
CREATE FUNCTION retoma.load(
    wanted_run bytea[], wanted_whole boolean[],
    step_run bytea[], step_step bigint[],
    receipt_run bytea[], receipt_key text[],
    due_before float8, few_items integer, small_input integer, page_size integer, page_bytes integer
) RETURNS TABLE (run bytea, part "char", number bigint, body bytea, input bytea)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT r.run, 'h'::"char", r.version, r.body, NULL::bytea
    FROM unnest(wanted_run) w(run) JOIN retoma.runs r USING (run);

    -- The first items in key order are the server's own, and for most runs all there are. The
    -- `coalesce` keeps the search for due items within the run, off the index of all timers.
    RETURN QUERY
    SELECT w.run, 'i'::"char", i.step, i.body,
           CASE WHEN octet_length(i.input) <= small_input THEN i.input END
    FROM unnest(wanted_run, wanted_whole) w(run, whole), LATERAL (
        (SELECT * FROM retoma.items WHERE run = w.run AND step <= 0)
        UNION ALL
        (SELECT * FROM retoma.items WHERE run = w.run AND step > 0
         ORDER BY step LIMIT CASE WHEN NOT w.whole THEN few_items END)
        UNION ALL
        (SELECT * FROM retoma.items
         WHERE run = w.run AND coalesce(due <= due_before, false) AND NOT w.whole)
    ) i;

    RETURN QUERY
    SELECT i.run, 'i'::"char", i.step, i.body, i.input
    FROM unnest(step_run, step_step) s(run, step),
         LATERAL (SELECT * FROM retoma.items WHERE run = s.run AND step = s.step LIMIT 1) i;

    RETURN QUERY
    SELECT w.run, 'n'::"char", n.number, n.body, NULL::bytea
    FROM unnest(wanted_run, wanted_whole) w(run, whole), LATERAL (
        SELECT number, body,
               sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS before
        FROM retoma.inbox WHERE run = w.run
        ORDER BY number LIMIT CASE WHEN NOT w.whole THEN page_size END
    ) n
    WHERE w.whole OR n.before < page_bytes;

    RETURN QUERY
    SELECT o.run, 'o'::"char", o.number, o.body, NULL::bytea
    FROM unnest(wanted_run) w(run),
         LATERAL (SELECT * FROM retoma.outbox WHERE run = w.run ORDER BY number) o
    ORDER BY o.number;

    RETURN QUERY
    SELECT r.run, 'r'::"char", 0::bigint, convert_to(r.key, 'UTF8'), NULL::bytea
    FROM unnest(receipt_run, receipt_key) k(run, key),
         LATERAL (SELECT * FROM retoma.receipts WHERE run = k.run AND key = k.key LIMIT 1) r;
END
$$;

-- Finds the oldest queued items of each lane. With `reserve_for`, other servers then skip them.
CREATE FUNCTION retoma.queued(
    lane_name text[], lane_after float8[], lane_room integer[], reserve_for float8
) RETURNS TABLE (lane text, run bytea, step bigint, since float8)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
#variable_conflict use_column
DECLARE
    moment float8 := retoma.now();
BEGIN
    IF reserve_for = 0 THEN
        RETURN QUERY
        SELECT l.name, i.run, i.step, i.since
        FROM unnest(lane_name, lane_after, lane_room) l(name, after, room), LATERAL (
            SELECT run, step, since FROM retoma.items
            WHERE lane = l.name AND since >= l.after ORDER BY since LIMIT l.room
        ) i;
        RETURN;
    END IF;
    -- A reservation only saves work, so it need not wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    -- Materialised, or the planner may run the subquery again and pass its limit.
    RETURN QUERY
    WITH found AS MATERIALIZED (
        SELECT i.run, i.step
        FROM unnest(lane_name, lane_after, lane_room) l(name, after, room), LATERAL (
            SELECT run, step FROM retoma.items
            WHERE lane = l.name AND since >= l.after AND (reserved IS NULL OR reserved < moment)
            ORDER BY since LIMIT l.room FOR UPDATE SKIP LOCKED
        ) i
    )
    UPDATE retoma.items i SET reserved = moment + reserve_for
    FROM found WHERE i.run = ANY (ARRAY[found.run]) AND i.step BETWEEN found.step AND found.step
    RETURNING i.lane COLLATE "default", i.run, i.step, i.since;
END
$$;
