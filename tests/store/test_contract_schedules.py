from retoma_server.store.schedules import ScheduleRow


def row(name, version=b"1", due=None, namespace="a"):
    return ScheduleRow(namespace, name, version, due, b"body" + version)


async def test_a_write_needs_the_stored_version(store):
    schedules = store.schedules
    assert await schedules.put(row("s"), None)
    assert not await schedules.put(row("s", b"2"), None)
    assert await schedules.put(row("s", b"2", 5.0), b"1")
    assert not await schedules.put(row("s", b"3"), b"1")
    assert await schedules.get("a", "s") == row("s", b"2", 5.0)
    assert not await schedules.delete("b", "s")
    assert await schedules.delete("a", "s")
    assert not await schedules.put(row("s", b"3"), b"2")
    assert await schedules.get("a", "s") is None


async def test_pages_go_by_id_and_the_soonest_by_time(store):
    schedules = store.schedules
    for each in row("é", due=1.0), row("b"), row("Z", due=3.0), row("c", due=2.0, namespace="b"):
        await schedules.put(each, None)
    assert [it.id for it in await schedules.page("a", "", 2)] == ["Z", "b"]
    assert [it.id for it in await schedules.page("a", "b", 2)] == ["é"]
    assert await schedules.soonest(2) == [(1.0, "a", "é"), (2.0, "b", "c")]
    assert len(await schedules.soonest(9)) == 3
