CREATE INDEX receipts_by_age ON retoma.receipts (at);

-- Deletes those of the given runs that have ended and owe nothing, and returns their keys.
-- Every table with a `run` column belongs in here; tests/limits/test_retention.py checks that.
CREATE FUNCTION retoma.delete_runs(wanted bytea[]) RETURNS bytea[] LANGUAGE plpgsql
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
    RETURN gone;
END
$$;

-- A run stays until its messages are delivered, and until the message that started it is
-- known to be: delivered again, that would start it afresh.
CREATE FUNCTION retoma.deletable(r retoma.runs) RETURNS boolean LANGUAGE sql STABLE
RETURN r.closed_at IS NOT NULL
    AND NOT EXISTS (SELECT FROM retoma.outbox o WHERE o.run = r.run)
    -- The `+ 0` keeps this search within the parent, off the index of every run's messages.
    AND NOT EXISTS (
        SELECT FROM retoma.outbox o WHERE o.run = r.parent AND o.sent_at + 0 <= r.closed_at + 1
    );

-- Deletes a batch of the runs that ended before a time. Servers skip each other's batches.
CREATE FUNCTION retoma.expire_runs(before float8, most integer) RETURNS integer LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off
AS $$
BEGIN
    RETURN cardinality(retoma.delete_runs(ARRAY(
        SELECT r.run FROM retoma.runs r WHERE r.closed_at < before AND retoma.deletable(r)
        ORDER BY r.closed_at LIMIT most FOR UPDATE SKIP LOCKED
    )));
END
$$;

-- Deletes up to `most` rows of histories that were left behind before a time, and returns how
-- many. Record 0 of a run stays: it tells a repeated start from another input.
CREATE FUNCTION retoma.trim_history(before float8, most integer) RETURNS integer LANGUAGE plpgsql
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
