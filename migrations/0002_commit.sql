-- The hot statements are functions so that their plans are cached behind a connection pooler too,
-- and can be pinned: these tables start empty and grow fast, and a plan made for an empty table
-- would scan the full one. For the same reason joins say `= ANY (ARRAY[x])` or use LATERAL: given a
-- plain `=`, the planner walks the whole index of a table that was empty when last analysed.

-- Commits a batch of decisions. Each group of arrays is a table of rows. A run whose version has
-- moved, or whose id is in use, is `lost`: none of its rows is written, and the others go ahead.
CREATE FUNCTION retoma.commit(
    new_run bytea[], new_version bigint[], new_created float8[], new_closed float8[],
    new_status smallint[], new_settled boolean[], new_namespace text[], new_id text[],
    new_workflow text[], new_parent bytea[], new_labels text[], new_body bytea[],

    old_run bytea[], old_expected bigint[], old_version bigint[], old_closed float8[],
    old_status smallint[], old_settled boolean[], old_build text[], old_body bytea[],

    read_run bytea[], read_expected bigint[],
    record_run bytea[], record_number integer[], record_body bytea[],
    dropped_run bytea[], dropped_step bigint[],

    item_run bytea[], item_step bigint[], item_claim bigint[], item_since float8[],
    item_due float8[], item_lane text[], item_worker text[], item_body bytea[], item_input bytea[],

    consumed_run bytea[], consumed_after bigint[], consumed_until bigint[],
    input_run bytea[], input_number bigint[], input_body bytea[],
    message_run bytea[], message_number bigint[], message_body bytea[],
    receipt_run bytea[], receipt_key text[],
    hook_run bytea[], hook_step bigint[], hook_namespace text[], hook_token text[], hook_ending text[],
    generation_run bytea[], generation_until integer[],
    chunk_run bytea[], chunk_until bigint[], chunk_body bytea[],

    OUT lost bytea[], OUT taken_run bytea[], OUT taken_token text[], OUT taken_by text[],
    OUT now float8
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    written bytea[];
BEGIN
    lost := '{}';
    now := retoma.now();

    IF cardinality(hook_run) > 0 THEN
        SELECT array_agg(h.run), array_agg(h.token), array_agg(coalesce(r.id, ''))
        INTO taken_run, taken_token, taken_by
        FROM unnest(hook_run, hook_namespace, hook_token, hook_ending) h(run, namespace, token, ending)
        JOIN retoma.hooks owner USING (namespace, token)
        LEFT JOIN retoma.runs r ON r.run = owner.run
        WHERE h.ending IS NULL AND owner.ending IS NULL AND owner.run <> h.run;
        lost := coalesce(taken_run, '{}');
    END IF;

    -- The caller sorts these by run, and the nested loop locks them in that order.
    IF cardinality(old_run) > 0 THEN
        WITH updated AS (
            UPDATE retoma.runs r
            SET version = o.version, closed_at = o.closed, status = o.status, settled = o.settled,
                build = o.build, body = o.body
            FROM unnest(old_run, old_expected, old_version, old_closed, old_status, old_settled,
                        old_build, old_body)
                 o(run, expected, version, closed, status, settled, build, body)
            WHERE r.run = o.run AND r.version = o.expected AND o.run <> ALL (lost)
            RETURNING r.run
        )
        SELECT coalesce(array_agg(run), '{}') INTO written FROM updated;
        IF cardinality(written) < cardinality(old_run) THEN
            lost := lost || ARRAY(SELECT unnest(old_run) EXCEPT SELECT unnest(written));
        END IF;
    END IF;

    IF cardinality(new_run) > 0 THEN
        WITH inserted AS (
            INSERT INTO retoma.runs (run, version, created_at, closed_at, status, settled,
                                     namespace, id, workflow, parent, labels, body)
            SELECT * FROM unnest(new_run, new_version, new_created, new_closed, new_status,
                                 new_settled, new_namespace, new_id, new_workflow, new_parent,
                                 new_labels::jsonb[], new_body)
            ON CONFLICT DO NOTHING
            RETURNING run
        )
        SELECT coalesce(array_agg(run), '{}') INTO written FROM inserted;
        IF cardinality(written) < cardinality(new_run) THEN
            lost := lost || ARRAY(SELECT unnest(new_run) EXCEPT SELECT unnest(written));
        END IF;
    END IF;

    -- A refusal or a duplicate writes nothing, but must not rest on a stale cache.
    IF cardinality(read_run) > 0 THEN
        lost := lost || ARRAY(
            SELECT c.run FROM unnest(read_run, read_expected) c(run, expected)
            WHERE c.expected IS DISTINCT FROM (SELECT version FROM retoma.runs WHERE run = c.run)
        );
    END IF;

    IF cardinality(record_run) > 0 THEN
        INSERT INTO retoma.history (run, number, body)
        SELECT * FROM unnest(record_run, record_number, record_body) n(run)
        WHERE n.run <> ALL (lost);
    END IF;

    IF cardinality(chunk_run) > 0 THEN
        INSERT INTO retoma.chunks (run, until, body)
        SELECT * FROM unnest(chunk_run, chunk_until, chunk_body) n(run) WHERE n.run <> ALL (lost);
    END IF;

    IF cardinality(dropped_run) > 0 THEN
        DELETE FROM retoma.items i USING unnest(dropped_run, dropped_step) d(run, step)
        WHERE i.run = ANY (ARRAY[d.run]) AND i.step = ANY (ARRAY[d.step]) AND d.run <> ALL (lost);
    END IF;

    IF cardinality(item_run) > 0 THEN
        INSERT INTO retoma.items AS i (run, step, claim, since, due, lane, worker, body, input)
        SELECT * FROM unnest(item_run, item_step, item_claim, item_since, item_due, item_lane,
                             item_worker, item_body, item_input) n(run)
        WHERE n.run <> ALL (lost)
        ON CONFLICT (run, step) DO UPDATE
        SET claim = excluded.claim, since = excluded.since, due = excluded.due, reserved = NULL,
            lane = excluded.lane, worker = excluded.worker, body = excluded.body,
            input = coalesce(excluded.input, i.input);
    END IF;

    IF cardinality(consumed_run) > 0 THEN
        DELETE FROM retoma.inbox i
        USING unnest(consumed_run, consumed_after, consumed_until) c(run, after, until)
        WHERE i.run = ANY (ARRAY[c.run]) AND i.number > c.after AND i.number <= c.until
          AND c.run <> ALL (lost);
    END IF;

    IF cardinality(input_run) > 0 THEN
        INSERT INTO retoma.inbox (run, number, body)
        SELECT * FROM unnest(input_run, input_number, input_body) n(run) WHERE n.run <> ALL (lost);
    END IF;

    IF cardinality(message_run) > 0 THEN
        INSERT INTO retoma.outbox (run, number, body, sent_at)
        SELECT *, now FROM unnest(message_run, message_number, message_body) n(run)
        WHERE n.run <> ALL (lost);
    END IF;

    IF cardinality(receipt_run) > 0 THEN
        INSERT INTO retoma.receipts (run, key, at)
        SELECT *, now FROM unnest(receipt_run, receipt_key) n(run) WHERE n.run <> ALL (lost);
    END IF;

    IF cardinality(hook_run) > 0 THEN
        -- Two runs that race for a token both pass the check above. The second then breaks the
        -- primary key, and finds the token taken when it is retried alone.
        DELETE FROM retoma.hooks owner
        USING unnest(hook_run, hook_namespace, hook_token) h(run, namespace, token)
        WHERE (owner.namespace, owner.token) = (h.namespace, h.token)
          AND (owner.ending IS NOT NULL OR owner.run = h.run) AND h.run <> ALL (lost);
        INSERT INTO retoma.hooks (run, step, namespace, token)
        SELECT run, step, namespace, token
        FROM unnest(hook_run, hook_step, hook_namespace, hook_token, hook_ending)
             h(run, step, namespace, token, ending)
        WHERE ending IS NULL AND run <> ALL (lost);
        INSERT INTO retoma.hooks (run, step, namespace, token, ending)
        SELECT * FROM unnest(hook_run, hook_step, hook_namespace, hook_token, hook_ending)
                      h(run, step, namespace, token, ending)
        WHERE ending IS NOT NULL AND run <> ALL (lost)
        ON CONFLICT DO NOTHING;
    END IF;

    IF cardinality(generation_run) > 0 THEN
        INSERT INTO retoma.generations (run, until, ended_at)
        SELECT *, now FROM unnest(generation_run, generation_until) n(run) WHERE n.run <> ALL (lost);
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
    FROM found WHERE i.run = ANY (ARRAY[found.run]) AND i.step = ANY (ARRAY[found.step])
    RETURNING i.lane COLLATE "default", i.run, i.step, i.since;
END
$$;
