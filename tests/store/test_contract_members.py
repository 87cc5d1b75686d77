"""What both stores do with leases, definitions and hints."""

from tests.support.waiting import until


async def members_of(store, *, reap=False):
    _, _, members = await store.members.heartbeat("server", 600, reap=reap)
    return {member.id: member for member in members}


async def test_a_lease_that_has_ended_never_comes_back(store):
    members = store.members
    assert await members.join("w", 600, "default", b"info")
    assert await members.join("w", 600, "default", b"ignored")
    assert await members.renew("w", "default", 600)
    assert await members.infos(["w", "nobody"]) == {"w": b"info"}
    await members.leave("w", graceful=True)
    await members.leave("w", graceful=False)
    assert not await members.renew("w", "default", 600)
    assert not await members.join("w", 600, "default", b"info")
    member = (await members_of(store))["w"]
    assert (member.namespace, member.ended, member.graceful) == ("default", True, True)


async def test_a_lease_belongs_to_its_namespace(store):
    await store.members.join("w", 600, "default", b"")
    assert not await store.members.join("w", 600, "other", b"")
    assert not await store.members.renew("w", "other", 600)
    assert not await store.members.renew("nobody", "default", 600)


async def test_expired_leases_end_only_when_reaped_and_only_the_ended_are_forgotten(store):
    await store.members.join("expired", -1, "default", b"")
    await store.members.join("live", 600, "default", b"")
    assert not (await members_of(store))["expired"].ended
    members = await members_of(store, reap=True)
    assert {name: (m.ended, m.graceful) for name, m in members.items()} == {
        "expired": (True, False),
        "live": (False, False),
    }
    await store.members.forget(["expired", "live"])
    assert (await members_of(store)).keys() == {"live"}
    assert await store.members.infos(["expired"]) == {}


async def test_a_server_is_told_that_it_was_taken_for_dead(store):
    async def revived():
        return (await store.members.heartbeat("other", -1, reap=True))[1]

    assert [await revived(), await revived()] == [True, False]
    other = (await members_of(store, reap=True))["other"]
    assert (other.namespace, other.ended) == (None, True)
    assert [await revived(), await revived()] == [True, False]


async def test_the_latest_definition_wins(store):
    await store.members.define("default", {("workflow", "a"): b"1", ("activity", "a"): b"2"})
    await store.members.define("default", {("workflow", "a"): b"3"})
    await store.members.define("other", {("workflow", "a"): b"4"})
    assert sorted(await store.members.definitions()) == [
        ("default", "activity", "a", b"2"),
        ("default", "workflow", "a", b"3"),
        ("other", "workflow", "a", b"4"),
    ]


async def test_a_listener_hears_each_hint_once(store):
    heard = []
    assert await store.listen(heard.append)
    assert await store.listen(heard.append)
    await store.notify(b"\x00\xff")
    await store.notify(b"last")
    await until(lambda: b"last" in heard)
    assert heard == [b"\x00\xff", b"last"]
