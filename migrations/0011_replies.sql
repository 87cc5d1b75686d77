-- Keeps the replies to updates. An older server would lose updates, so the functions that it commits
-- with are dropped.
COMMENT ON TABLE retoma.migrations IS 'oldest schema: 11';

-- What became of each update that has ended, by its number in the run and by its caller's key.
CREATE TABLE retoma.replies (
    number bigint NOT NULL,
    run    bytea NOT NULL,
    key    text COLLATE "C" NOT NULL,
    body   bytea NOT NULL,
    PRIMARY KEY (run, number)
);

CREATE INDEX replies_by_key ON retoma.replies (run, key);

CREATE TYPE retoma.new_reply AS (run bytea, number bigint, key text, body bytea);

DROP FUNCTION retoma.commit_linked, retoma.commit_limited, retoma.commit;

CREATE FUNCTION retoma.commit(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],
    new_step_inputs retoma.new_step_input[], new_replies retoma.new_reply[],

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

    -- A retry of the run takes on the updates that its end had cut off, and writes them again.
    IF new_replies IS NOT NULL THEN
        INSERT INTO retoma.replies (run, number, key, body)
        SELECT * FROM unnest(new_replies) WHERE run <> ALL (lost)
        ON CONFLICT (run, number) DO UPDATE SET body = excluded.body;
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

CREATE FUNCTION retoma.commit_limited(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],
    new_step_inputs retoma.new_step_input[], new_replies retoma.new_reply[],
    new_permits retoma.new_permit[], touched retoma.touched_limit[],

    OUT lost bytea[], OUT taken_run bytea[], OUT taken_token text[], OUT taken_by text[],
    OUT now float8, OUT refused_run bytea[], OUT refused_key text[], OUT woke boolean
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    void tid[];
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'commit_limited needs the isolation level read committed';
    END IF;

    -- Keys share 256 locks, since Postgres has room for only so many.
    PERFORM pg_advisory_xact_lock(hashtext('retoma.permits'), bucket) FROM (
        SELECT hashtext(key) & 255 AS bucket FROM unnest(new_permits)
        UNION SELECT hashtext(key) & 255 FROM unnest(touched)
        ORDER BY 1
    ) buckets;

    IF new_permits IS NOT NULL THEN
        WITH held AS MATERIALIZED (
            SELECT key, place, cost, counts FROM retoma.counted_permits
            WHERE key = ANY (ARRAY(SELECT DISTINCT key FROM unnest(new_permits)))
        ), asked AS (
            -- What is held comes first under each key, and then those who have had their turn.
            SELECT NULL::bytea AS run, key, sum(cost) AS extra, 'infinity'::float8 AS most,
                   false AS barred, 0 AS turn
            FROM held WHERE counts GROUP BY key
            UNION ALL
            SELECT run, key, extra, most, NOT may_pass AND coalesce(
                (SELECT closed FROM retoma.awaited_limits WHERE key = n.key), false
            ), 2 - may_pass::integer
            FROM unnest(new_permits) n
        ), summed AS (
            SELECT *, sum(extra) FILTER (WHERE NOT barred)
                OVER (PARTITION BY key ORDER BY turn, run ROWS UNBOUNDED PRECEDING) AS used
            FROM asked
        )
        SELECT array_agg(run), array_agg(key), ARRAY(SELECT place FROM held WHERE NOT counts)
        INTO refused_run, refused_key, void
        FROM summed WHERE barred OR used > most * (1 + 1e-9);
        DELETE FROM retoma.permits WHERE ctid = ANY (void);
    END IF;

    IF refused_run IS NOT NULL THEN
        -- No run has this version, so `commit` finds them lost.
        read_runs := read_runs || ARRAY(SELECT (r, -1)::retoma.run_number FROM unnest(refused_run) r);
        new_runs := ARRAY(SELECT n FROM unnest(new_runs) n WHERE n.run <> ALL (refused_run));
        changed_runs := ARRAY(SELECT c FROM unnest(changed_runs) c WHERE c.run <> ALL (refused_run));
    END IF;

    SELECT * INTO lost, taken_run, taken_token, taken_by, now FROM retoma.commit(
        new_runs, changed_runs, read_runs, new_records, dropped_items, new_items, consumed, new_inputs,
        new_messages, new_receipts, new_hooks, new_generations, new_chunks, new_step_inputs, new_replies
    );

    IF new_permits IS NOT NULL THEN
        INSERT INTO retoma.permits (run, key, step, claim, cost, expires_at)
        SELECT run, key, step, claim, cost, expires_at FROM unnest(new_permits) WHERE run <> ALL (lost)
        ON CONFLICT (run, claim, key) DO UPDATE SET expires_at = excluded.expires_at;
    END IF;

    INSERT INTO retoma.awaited_limits AS a (key, namespace, due)
    SELECT key, namespace, now FROM unnest(touched) t WHERE run <> ALL (lost)
    GROUP BY key, namespace
    HAVING bool_or(is_awaited) OR (SELECT true FROM retoma.awaited_limits WHERE key = t.key)
    ORDER BY key COLLATE "C"
    ON CONFLICT (key) DO UPDATE SET due = least(a.due, excluded.due), stamp = DEFAULT;
    woke := FOUND;
END
$$;

CREATE FUNCTION retoma.commit_linked(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],
    new_step_inputs retoma.new_step_input[], new_replies retoma.new_reply[],
    new_permits retoma.new_permit[], touched retoma.touched_limit[],
    links retoma.new_link[], relabelled retoma.new_labels[],

    OUT lost bytea[], OUT taken_run bytea[], OUT taken_token text[], OUT taken_by text[],
    OUT now float8, OUT refused_run bytea[], OUT refused_key text[], OUT woke boolean
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off
AS $$
DECLARE
    link retoma.new_link;
    held retoma.new_link[] := '{}';
BEGIN
    FOR link IN SELECT * FROM unnest(links) ORDER BY source LOOP
        IF link.replaces = 0 THEN
            -- A deletion now waits for this commit, and so whoever erases the source finds the fork.
            PERFORM FROM retoma.runs WHERE run = link.source FOR KEY SHARE;
        ELSE
            -- No commit makes a negative version, so whatever was decided on the old one is lost.
            UPDATE retoma.runs SET id = id || chr(31) || encode(run, 'hex'), version = -version
            WHERE run = link.source AND version = link.replaces AND closed_at IS NOT NULL
              AND strpos(id, chr(31)) = 0;
        END IF;
        IF FOUND THEN
            held := held || link;
        ELSE
            read_runs := read_runs || (link.run, -1)::retoma.run_number;
            new_runs := ARRAY(SELECT n FROM unnest(new_runs) n WHERE n.run <> link.run);
        END IF;
    END LOOP;

    SELECT * INTO lost, taken_run, taken_token, taken_by, now, refused_run, refused_key, woke
    FROM retoma.commit_limited(
        new_runs, changed_runs, read_runs, new_records, dropped_items, new_items, consumed, new_inputs,
        new_messages, new_receipts, new_hooks, new_generations, new_chunks, new_step_inputs,
        new_replies, new_permits, touched
    );

    FOREACH link IN ARRAY held LOOP
        IF link.run = ANY (lost) THEN
            UPDATE retoma.runs SET id = split_part(id, chr(31), 1), version = link.replaces
            WHERE run = link.source AND link.replaces <> 0;
        ELSIF link.replaces = 0 THEN
            UPDATE retoma.runs SET forked_from = link.source WHERE run = link.run;
        ELSE
            -- The keys that belong to the id, as they are and as encryption hashes them.
            UPDATE retoma.receipts r SET run = link.run
            WHERE run = link.source AND (starts_with(key, 's:') OR starts_with(key, '#s:'))
              AND NOT EXISTS (SELECT FROM retoma.receipts WHERE run = link.run AND key = r.key);
        END IF;
    END LOOP;

    UPDATE retoma.runs r
    SET labels = nullif(jsonb_strip_nulls(coalesce(r.labels, '{}') || l.patch::jsonb), '{}')
    FROM unnest(relabelled) l WHERE r.run = ANY (ARRAY[l.run]) AND l.run <> ALL (lost);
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
    DELETE FROM retoma.replies WHERE run = ANY (gone);
    RETURN gone;
END
$$;
