-- Adds what restarts, bulk operations, erasure and encryption need.
COMMENT ON TABLE retoma.migrations IS 'oldest schema: 10';

ALTER TABLE retoma.runs ADD COLUMN forked_from bytea;
CREATE INDEX runs_by_source ON retoma.runs (forked_from) WHERE forked_from IS NOT NULL;

ALTER TABLE retoma.events ADD COLUMN woken bigint, ADD COLUMN labels jsonb;
CREATE INDEX events_by_label ON retoma.events USING gin (labels jsonb_path_ops) WHERE labels IS NOT NULL;

ALTER TABLE retoma.members ADD COLUMN encryption_key text COLLATE "C";

-- Operations on many runs. `action` and `phase` are the enums of run_service.proto.
CREATE TABLE retoma.bulks (
    created_at   double precision NOT NULL,
    -- When a server should next work on it. Null once nothing is left to do.
    due          double precision,
    total        bigint NOT NULL,
    done         bigint NOT NULL DEFAULT 0,
    skipped      bigint NOT NULL DEFAULT 0,
    refused      bigint NOT NULL DEFAULT 0,
    events       bigint NOT NULL DEFAULT 0,
    schedules    bigint NOT NULL DEFAULT 0,
    action       smallint NOT NULL,
    phase        smallint NOT NULL,
    id           bytea PRIMARY KEY,
    -- The pass over its runs has come this far.
    after        bytea NOT NULL DEFAULT '',
    namespace    text COLLATE "C" NOT NULL,
    actor        text NOT NULL,
    stopped_by   text NOT NULL DEFAULT '',
    problems     text[] NOT NULL DEFAULT '{}',
    problem_runs bytea[] NOT NULL DEFAULT '{}',
    -- Its request, as the labels and the rest. Both are null once those labels have been erased.
    labels       jsonb,
    body         bytea
);

CREATE INDEX bulks_by_due ON retoma.bulks (due) WHERE due IS NOT NULL;
CREATE INDEX bulks_by_age ON retoma.bulks (namespace, created_at);

-- The runs that each has yet to reach.
CREATE TABLE retoma.bulk_runs (
    bulk   bytea NOT NULL,
    target bytea NOT NULL,
    PRIMARY KEY (bulk, target)
);

-- The keys that rows may be encrypted under. The keys themselves are never stored.
CREATE TABLE retoma.encryption_keys (
    -- When a server that writes under it last renewed its lease.
    used_at double precision NOT NULL DEFAULT 0,
    id      text COLLATE "C" PRIMARY KEY,
    -- The secret of all keyed hashes, which outlasts rotation, encrypted under this key.
    body    bytea NOT NULL
);

CREATE TYPE retoma.new_link AS (run bytea, source bytea, replaces bigint);
CREATE TYPE retoma.new_labels AS (run bytea, patch text);

-- Commits a batch in which a run changes its labels, or a new run comes from another. A fork is lost
-- if its source is gone. A run that `replaces` a version of its source is lost if that has moved; if
-- not, the source's id gets chr(31) and its key added, which frees the id.
CREATE FUNCTION retoma.commit_linked(
    new_runs retoma.new_run[], changed_runs retoma.changed_run[], read_runs retoma.run_number[],
    new_records retoma.run_row[], dropped_items retoma.run_number[], new_items retoma.new_item[],
    consumed retoma.run_span[], new_inputs retoma.run_row[], new_messages retoma.run_row[],
    new_receipts retoma.new_receipt[], new_hooks retoma.new_hook[],
    new_generations retoma.run_number[], new_chunks retoma.run_row[],
    new_step_inputs retoma.new_step_input[],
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
        new_permits, touched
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
