async def test_a_question_is_taken_once_for_each_posting(store):
    questions = store.query_relay
    await questions.post("one", "lane", b"?")
    assert await questions.take(["other"]) == []
    assert await questions.take(["lane", "other"]) == [("lane", b"?")]
    assert await questions.take(["lane"]) == []
    await questions.post("one", "lane", b"?")
    assert await questions.take(["lane"]) == [("lane", b"?")]


async def test_an_answer_waits_for_its_asker(store):
    questions = store.query_relay
    for name in ("one", "two", "three"):
        await questions.post(name, "lane", name.encode())
    for name in ("one", "three", "unknown"):
        await questions.answer(name, b"!")
    assert await questions.answers(["one", "two", "unknown"]) == {"one": b"!"}
    assert await questions.take(["lane"]) == [("lane", b"two")]
    await questions.forget("one", 3600)
    assert await questions.answers(["one", "three"]) == {"three": b"!"}
    await questions.forget("one", -1)
    assert await questions.answers(["three"]) == {}
