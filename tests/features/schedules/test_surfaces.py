"""The command line, the console, HTTP and the blocking client."""

import asyncio
import json
import re
from html import unescape

import pytest

from retoma import ScheduleNotFound, SyncClient
from retoma_server.cli.app import build_app
from tests.features.schedules import app
from tests.surfaces.web.conftest import http  # noqa: F401


async def test_the_command_line(served, capsys):
    await served.worker(app)

    async def schedule(*words):
        words = ["schedule", *words, "--address", served.main.address, "--patience", "30"]
        capsys.readouterr()
        command, bound, _ = build_app().parse_args(words, exit_on_error=False)
        assert not await command(*bound.args, **bound.kwargs)
        return capsys.readouterr().out

    made = await schedule("set", "s", "report", '"a"', "--cron", "0 9 1 jan *", "--overlap=allow")
    assert 'report("a")' in made
    assert "0 9 1 JAN * in UTC" in made
    await schedule("pause", "s")
    assert re.search(r"s +report +0 9 1 JAN \* +UTC +paused", await schedule("list"))
    assert json.loads(await schedule("trigger", "s", "--wait")) == "report on a"
    await schedule("resume", "s")
    shown = json.loads(await schedule("show", "s", "--json"))
    assert (shown["args"], shown["overlap"], shown["started"]) == (["a"], "allow", 1)
    assert shown["next_at"].endswith("-01-01T09:00:00.000Z")
    await schedule("delete", "s")
    assert json.loads(await schedule("list", "--json")) == []
    with pytest.raises(ScheduleNotFound):
        await schedule("delete", "s")


async def test_the_console(served, http):  # noqa: F811
    assert "There are no schedules" in (await http.get("/schedules")).text
    schedule = await served.client.schedule('<b>"a/b', app.endless, cron="@yearly")

    async def press(title):
        page = (await http.get("/schedules")).text
        assert "<b>" not in page
        fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page)
        (action,) = re.findall(rf'(?s)action="([^"]*)"(?:(?!action=).)*>{title}<', page)
        data = {name: unescape(value) for name, value in fields}
        return await http.post(unescape(action), data=data, follow_redirects=True)

    assert "Paused" in (await press("Pause")).text
    assert (await schedule.describe()).paused
    await press("Resume")
    assert not (await schedule.describe()).paused
    assert "This is the new run" in (await press("Run now")).text
    assert "is still open" in (await press("Run now")).text
    assert (await schedule.describe()).started == 1


async def test_http(served, http):  # noqa: F811
    url = "/api/v1/schedules/s"
    body = {"workflow": "report", "args": ["a"], "cron": "@yearly", "overlap": "allow"}
    made = (await http.put(url, json={**body, "deadline": "1m"})).json()
    assert made["schedule"].items() >= {**body, "deadline": 60, "timezone": "UTC"}.items()
    assert made["next_at"].endswith("-01-01T00:00:00.000000Z")
    assert (await http.put(url, json={**body, "cron": "never"})).status_code == 400
    assert (await http.post(f"{url}/pause")).json()["paused"]
    triggers = [await http.post(f"{url}/trigger", headers={"Idempotency-Key": k}) for k in "aab"]
    assert [it.status_code for it in triggers] == [201, 200, 201]
    assert (await http.get("/api/v1/schedules")).json()["schedules"][0]["started"] == 2
    assert (await http.delete(url)).json() == {"deleted": True}
    assert (await http.get(url)).status_code == 404


async def test_the_blocking_client(served):
    await served.worker(app)

    def use():
        with SyncClient(served.main.address) as client:
            schedule = client.schedule("s", app.report, "a", cron="@yearly")
            client.get_schedule("s").pause()
            return schedule.trigger().result(), [it.paused for it in client.schedules()]

    assert await asyncio.to_thread(use) == ("report on a", [True])
