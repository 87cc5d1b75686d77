"""Reads server-sent events, as a name, an id and data each."""

import json


async def events(response):
    event = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        event[name] = value
        if not line:
            if "event" in event:
                yield event["event"], event.get("id"), json.loads(event["data"])
            event = {}
