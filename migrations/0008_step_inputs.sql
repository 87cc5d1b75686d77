-- Keeps large inputs as differences. A 0.1.0 server cannot read those, so the `commit` that it
-- calls is dropped: one that is still running can write nothing from here on.
COMMENT ON TABLE retoma.migrations IS 'oldest schema: 8';

-- Large inputs of activities, each as its difference from that of the step `base`. `history` is the
-- number of the first record of the history that has the step.
CREATE TABLE retoma.step_inputs (
    history bigint NOT NULL,
    step    bigint NOT NULL,
    base    bigint NOT NULL,
    run     bytea NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (run, history, step)
);

CREATE TYPE retoma.new_step_input AS (run bytea, history bigint, step bigint, base bigint, body bytea);

-- Postgres's default compression takes longer than all the rest of a large commit.
DO $$
DECLARE
    target text[];
BEGIN
    FOREACH target SLICE 1 IN ARRAY ARRAY[
        ['history', 'body'], ['inbox', 'body'], ['outbox', 'body'], ['step_inputs', 'body'],
        ['items', 'input']
    ] LOOP
        EXECUTE format('ALTER TABLE retoma.%I ALTER %I SET COMPRESSION lz4', target[1], target[2]);
    END LOOP;
EXCEPTION WHEN feature_not_supported THEN
    NULL;  -- this Postgres was built without lz4
END
$$;

DROP FUNCTION retoma.commit;

CREATE FUNCTION retoma.commit(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],
    new_step_inputs retoma.new_step_input[],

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
        FROM unnest(new_runs) n WHERE run <> ALL (lost)
          -- A late copy of a child's start must not bring back what has been erased.
          AND (parent IS NULL OR (SELECT true FROM retoma.runs p WHERE p.run = n.parent))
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

    IF new_step_inputs IS NOT NULL THEN
        INSERT INTO retoma.step_inputs (run, history, step, base, body)
        SELECT * FROM unnest(new_step_inputs) WHERE run <> ALL (lost);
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

CREATE OR REPLACE FUNCTION retoma.delete_runs(wanted bytea[]) RETURNS bytea[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    gone bytea[];
    -- Records past these are left to `trim_history`, so that a huge run keeps the batch small.
    first_records CONSTANT integer := 64;
BEGIN
    WITH deleted AS (
        DELETE FROM retoma.runs r WHERE r.run = ANY (wanted) AND retoma.deletable(r) RETURNING r.run
    )
    SELECT coalesce(array_agg(run), '{}') INTO gone FROM deleted;

    DELETE FROM retoma.history WHERE run = ANY (gone) AND number < first_records;
    DELETE FROM retoma.generations WHERE run = ANY (gone);
    INSERT INTO retoma.generations (run, until, ended_at)
    SELECT g.run, 2147483647, '-infinity' FROM unnest(gone) g(run)
    WHERE EXISTS (SELECT FROM retoma.history WHERE run = g.run AND number >= first_records);

    DELETE FROM retoma.items WHERE run = ANY (gone);
    DELETE FROM retoma.inbox WHERE run = ANY (gone);
    DELETE FROM retoma.receipts WHERE run = ANY (gone);
    DELETE FROM retoma.hooks WHERE run = ANY (gone);
    DELETE FROM retoma.chunks WHERE run = ANY (gone);
    DELETE FROM retoma.step_inputs WHERE run = ANY (gone);
    RETURN gone;
END
$$;

CREATE OR REPLACE FUNCTION retoma.trim_history(before float8, most integer) RETURNS integer LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    generation record;
    room integer := most;
    deleted integer;
BEGIN
    FOR generation IN
        SELECT run, until FROM retoma.generations WHERE ended_at < before
        ORDER BY ended_at LIMIT most FOR UPDATE SKIP LOCKED
    LOOP
        -- Two generations of one run overlap, so another server may hold some of these records.
        DELETE FROM retoma.history WHERE run = generation.run AND number = ANY (ARRAY(
            SELECT number FROM retoma.history
            WHERE run = generation.run AND number > 0 AND number < generation.until
            ORDER BY number LIMIT room FOR UPDATE SKIP LOCKED
        ));
        GET DIAGNOSTICS deleted = ROW_COUNT;
        room := room - deleted;
        EXIT WHEN room = 0;
        DELETE FROM retoma.step_inputs WHERE run = generation.run AND history < generation.until;
        DELETE FROM retoma.generations
        WHERE run = generation.run AND until = generation.until AND NOT EXISTS (
            SELECT FROM retoma.history
            WHERE run = generation.run AND number > 0 AND number < generation.until
        );
        room := room - 1;
        EXIT WHEN room = 0;
    END LOOP;
    RETURN most - room;
END
$$;
