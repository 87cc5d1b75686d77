"""The hot statements read only their own rows, also with plans made when the tables were empty."""

import pytest

from retoma.v1.history_pb2 import Limit
from retoma.v1.run_service_pb2 import ListRequest
from retoma_server.core.permits import key_of
from retoma_server.core.run import Wanted
from retoma_server.store.base import ShortHistory
from retoma_server.store.encryption.cipher import Cipher
from retoma_server.store.keys import LAST_KEY
from retoma_server.store.permits import Looked
from retoma_server.store.postgres.database import Database
from retoma_server.store.postgres.permits import PostgresPermits
from retoma_server.store.postgres.runs import PostgresRuns
from retoma_server.store.postgres.statements import STATEMENTS
from retoma_server.store.postgres.stats import PostgresStats
from retoma_server.store.stats import LaneSpan
from tests.unit.core.rig import COMPLETE, START, Rig, activity, piggybacked, timer

OTHERS = 5000
FILL = f"""
    CREATE TABLE public.others AS
    SELECT n, uuid_send(gen_random_uuid()) AS run FROM generate_series(1, {OTHERS}) n;
    INSERT INTO retoma.runs
        (run, version, created_at, status, settled, namespace, id, workflow, body)
    SELECT run, 1, n, 1, false, 'default', run, 'other', '' FROM others;
    INSERT INTO retoma.history (run, number, body) SELECT run, 0, '' FROM others;
    INSERT INTO retoma.inbox (run, number, body) SELECT run, 1, '' FROM others;
    INSERT INTO retoma.outbox (run, number, body, sent_at) SELECT run, 1, '', 1e10 FROM others;
    INSERT INTO retoma.receipts (run, key, at) SELECT run, 'key', 0 FROM others;
    INSERT INTO retoma.items (run, step, claim, since, due, lane, worker, body)
    SELECT run, 1, 0, n, 1e10, 'crowded', 'busy', '' FROM others;
    INSERT INTO retoma.permits (run, step, claim, cost, key) SELECT run, 1, 0, 1, n FROM others;
    INSERT INTO retoma.awaited_limits (key, namespace, due) SELECT run, 'default', 1e10 FROM others;
    DROP TABLE others;
"""
LET_MOST_END = """
    DELETE FROM retoma.items; DELETE FROM retoma.inbox; DELETE FROM retoma.outbox;
    DELETE FROM retoma.permits; DELETE FROM retoma.awaited_limits;
    DELETE FROM retoma.receipts; DELETE FROM retoma.runs WHERE created_at > 60;
    DELETE FROM retoma.history WHERE run NOT IN (SELECT run FROM retoma.runs);
"""
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = 'retoma'::regnamespace
"""


class CountingDatabase:
    """Keeps, for each statement, the most rows and index entries that one call of it read."""

    def __init__(self, connection):
        self._connection = connection
        self.most_read, self.cipher = {}, Cipher()

    async def fetch(self, name, *args, **_):
        async with self._connection.transaction():
            before = await self._connection.fetchval(ROWS_READ)
            rows = await self._connection.fetch(STATEMENTS[name], *args)
            read = await self._connection.fetchval(ROWS_READ) - before
        self.most_read[name] = max(read, self.most_read.get(name, 0))
        return rows

    fetch_read_committed = fetch


async def look_at_limits(database, key):
    permits, stats = PostgresPermits(database), PostgresStats(database)
    [taken], _ = await permits.take_due(100, 2)
    await stats.lanes_in([LaneSpan("a", "z", 5)])
    await permits.waiting({"crowded": 5})
    await permits.usage([key])
    await permits.put_back([Looked(key, taken.stamp, None, False, False)])


async def live_one_run(database, number):
    runs, limit = PostgresRuns(database), Limit(name="one", limit=1, cost=1)
    key = bytes([number]) * 16
    rig = Rig(key, id=f"run-{number}", commits=False)
    for act in (
        lambda: None,
        lambda: rig.turn(activity(1), timer(2, 60)),
        lambda: rig.signal("key"),
        lambda: rig.turn(*(activity(step, limits=[limit]) for step in (3, 4))),
        lambda: rig.turn(piggybacked(rig.tasks[0]), COMPLETE),
    ):
        act()
        assert not (await runs.commit([rig.run], rig.run.version + 1)).lost
        rig.run.committed(rig.run.version + 1)
        await runs.load({key: Wanted(steps={1}, dedupe_keys={"key"})}, START)
    await runs.find("default", f"run-{number}")
    await runs.get(key)
    await runs.short_histories([ShortHistory(key, "default", 0, 3)])
    await look_at_limits(database, key_of("default", limit))
    await runs.history(key, 0, 10)
    await runs.unsettled([key])
    await runs.short_endings([key])
    await runs.held_by("w")
    await runs.due(0, START + 3, 5000)
    await runs.undelivered(START)
    await runs.delivered([(key, 1)])
    for reserve_for in (0, 0.5):
        await runs.queued([("crowded", 0, 5), ("empty", 0, 5)], reserve_for)
    for request in (ListRequest(), ListRequest(workflow="flow")):
        await runs.search("default", request, None, LAST_KEY, 5)


async def test_a_step_of_a_wide_run_reads_no_siblings(database_url):
    connection = await Database(database_url)._take()
    counting = CountingDatabase(connection)
    runs = PostgresRuns(counting)
    rig = Rig(commits=False)
    try:
        # By these statistics a run has one item, so that its key alone seems to find the row.
        await connection.execute(FILL + "ANALYZE")
        rig.turn(*map(activity, range(1, 1001)))
        await runs.commit([rig.run], 1)
        rig.run.committed(1)
        await connection.execute(
            "INSERT INTO retoma.outbox SELECT n, 1e10, $1, '' FROM generate_series(1, 1000) n",
            rig.run.key,
        )
        await connection.execute("UPDATE retoma.items SET lane = 'wide' WHERE step > 1")
        rig.turn(piggybacked(rig.tasks[0]))
        assert not (await runs.commit([rig.run], 2)).lost
        await runs.delivered([(rig.run.key, 1)])
        assert len(await runs.queued([("wide", 0, 5)], 0.5)) == 5
    finally:
        await connection.close()
    assert max(counting.most_read.values()) < 300, counting.most_read


@pytest.mark.parametrize("vacuumed", [False, True], ids=["new", "vacuumed while idle"])
@pytest.mark.slow
async def test_no_hot_statement_reads_other_runs_rows(database_url, vacuumed):
    database = Database(database_url)
    connection = await database._take()
    counting = CountingDatabase(connection)
    try:
        if vacuumed:
            await connection.execute(FILL + LET_MOST_END)
            await connection.execute("VACUUM ANALYZE")
        # Postgres may settle on one plan for a statement after five calls.
        for number in range(7):
            await live_one_run(counting, number)
        await connection.execute(FILL)
        await live_one_run(counting, 7)
        await connection.execute("ANALYZE")
        await live_one_run(counting, 8)
    finally:
        await connection.close()
    assert counting.most_read["commit"] > 0
    assert max(counting.most_read.values()) < 300, counting.most_read
