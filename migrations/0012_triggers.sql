-- Adds what triggers and webhooks need.
COMMENT ON TABLE retoma.migrations IS 'oldest schema: 12';

ALTER TABLE retoma.definitions ADD COLUMN triggers bigint;
CREATE INDEX definitions_with_triggers ON retoma.definitions (namespace) WHERE triggers IS NOT NULL;

-- What events do through triggers. They are inserted with their event, and deleted with it.
CREATE TABLE retoma.reactions (
    -- Those of one workflow and run id are carried out in this order.
    number    bigint GENERATED ALWAYS AS IDENTITY,
    -- When its event was accepted, and when a server should next look at it.
    at        double precision NOT NULL,
    due       double precision NOT NULL,
    -- A ReactionState of triggers.proto, in which 1 is pending and 2 is done. It changes once.
    state     smallint NOT NULL,
    id        bytea PRIMARY KEY,
    event     bytea NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    workflow  text COLLATE "C" NOT NULL,
    run_id    text COLLATE "C" NOT NULL,
    body      bytea NOT NULL
);

CREATE INDEX reactions_by_event ON retoma.reactions (event);
CREATE INDEX reactions_by_due ON retoma.reactions (due) WHERE state = 1;
CREATE INDEX reactions_in_order ON retoma.reactions (namespace, workflow, run_id, number)
    WHERE state = 1;

-- The addresses at which other systems publish events. The body has their secrets.
CREATE TABLE retoma.webhooks (
    -- Never used twice. Each write is conditional on it.
    version   bytea NOT NULL,
    namespace text COLLATE "C" NOT NULL,
    id        text COLLATE "C" NOT NULL,
    body      bytea NOT NULL,
    PRIMARY KEY (namespace, id)
);

-- A link whose `replaces` is null now names a reaction, which the run's commit marks as done.
CREATE OR REPLACE FUNCTION retoma.commit_linked(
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
        IF link.replaces IS NULL THEN
            PERFORM FROM retoma.reactions WHERE id = link.source AND state = 1 FOR UPDATE;
        ELSIF link.replaces = 0 THEN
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
            changed_runs := ARRAY(SELECT c FROM unnest(changed_runs) c WHERE c.run <> link.run);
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
        ELSIF link.replaces IS NULL THEN
            UPDATE retoma.reactions SET state = 2 WHERE id = link.source;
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
