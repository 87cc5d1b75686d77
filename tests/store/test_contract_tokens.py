from retoma_server.store.tokens import Token


async def test_a_name_belongs_to_one_live_token_of_a_namespace(store):
    tokens = store.tokens
    assert await tokens.add(b"1", Token("red", "ci", "client"))
    assert not await tokens.add(b"2", Token("red", "ci", "admin"))
    assert not await tokens.add(b"1", Token("blue", "ci", "admin"))
    assert await tokens.add(b"3", Token("blue", "ci", "viewer"))

    assert not await tokens.revoke("red", "ci", except_digest=b"1")
    assert await tokens.revoke("red", "ci")
    assert not await tokens.revoke("red", "ci")
    assert await tokens.add(b"2", Token("red", "ci", "admin"))

    assert (await tokens.find(b"1")).revoked_at
    assert await tokens.find(b"4") is None
    assert [(it.namespace, it.role, bool(it.revoked_at)) for it in await tokens.all()] == [
        ("blue", "viewer", False),
        ("red", "client", True),
        ("red", "admin", False),
    ]
