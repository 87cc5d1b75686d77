"""Reads what a tab of `tabs.js` shows."""

from tests.support.waiting import until


def parts_of(message):
    """Return each text, and for each tool call its name, its state and its result."""
    return [
        part["text"]
        if part["type"] == "text"
        else (part["type"], part["state"], part.get("output", part.get("errorText")))
        for part in message["parts"]
        if part["type"] != "step-start"
    ]


async def shows(ai, tab, parts, status="streaming"):
    """Wait until the tab's last message is a reply with these parts, and return the tab."""
    seen = None

    async def is_shown():
        nonlocal seen
        seen = await ai("look", tab)
        last = seen["messages"][-1]
        return (last["role"], parts_of(last), seen["status"]) == ("assistant", parts, status)

    try:
        await until(is_shown, timeout=60, pause=0.03)
    except AssertionError:
        raise AssertionError(f"expected {parts} and {status}, and the tab has {seen}") from None
    return seen
