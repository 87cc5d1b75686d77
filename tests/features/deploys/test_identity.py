"""A call runs the function that its caller meant, and not another of the same name."""

import importlib
import sys

import pytest

from tests.features.deploys.deploying import until_retrying, why_blocked
from tests.support.waiting import until

USER = """
from retoma import activity, workflow

@activity{settings}
async def create_user(name: str) -> str:
    return "{system} " + name

@workflow
async def onboard() -> str:
    return "{system}"
"""
CALLER = """
from retoma import workflow
import {module}

@workflow
async def sign_up() -> str:
    return await {module}.create_user("ana")

@workflow
async def delegate() -> str:
    return await {module}.onboard()
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(name, text):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in names:
        sys.modules.pop(name, None)


def system(module, name, settings=""):
    return module(name, USER.format(system=name, settings=settings))


@pytest.mark.parametrize(("flow", "result"), [("sign_up", "crm ana"), ("delegate", "crm")])
async def test_another_function_of_the_same_name_does_not_run(fleet, module, flow, result):
    crm, billing = system(module, "crm"), system(module, "billing")
    caller = module("caller", CALLER.format(module="crm"))
    await fleet.deploy(caller.sign_up, caller.delegate, billing)
    run = blocked = await fleet.client.start(flow)
    if flow == "delegate":
        started = await until(lambda: children(fleet.client, run))
        blocked = fleet.client.run(started[0])
    reason = await why_blocked(blocked)
    assert "crm." in reason and "billing." in reason and "name=" in reason
    await fleet.deploy(caller.sign_up, caller.delegate, crm)
    assert await run.result() == result


async def children(client, run):
    return [it.id async for it in client.runs(parent=run.id)]


async def test_a_function_with_a_name_is_known_by_that_alone(fleet, module):
    system(module, "named_crm", "(name='create_user')")
    billing = system(module, "named_billing")
    caller = module("named_caller", CALLER.format(module="named_crm"))
    await fleet.deploy(caller.sign_up, billing)
    assert await fleet.client.execute("sign_up") == "named_billing ana"


async def test_a_stub_stands_for_whichever_function_has_its_name(fleet, module):
    stub = "from retoma import activity\n@activity\nasync def create_user(who: str) -> str: ...\n"
    module("stubs", stub)
    caller = module("stub_caller", CALLER.format(module="stubs"))
    await fleet.deploy(caller.sign_up, system(module, "remote"))
    assert await fleet.client.execute("sign_up") == "remote ana"


MOVING = """
import os
from retoma import Retry, activity

@activity(retry=Retry(attempts=None, first_delay=0.05, backoff=1))
async def create_user(name: str) -> str:
    assert not os.environ.get("DOWN")
    return name
"""


@pytest.mark.slow
async def test_a_function_may_move_to_another_module(processes, tmp_path):
    def release(name):
        folder = tmp_path / name
        folder.mkdir()
        (folder / f"{name}.py").write_text(MOVING)
        (folder / "app.py").write_text(CALLER.format(module=name))
        return {"cwd": folder}

    await processes.server()
    old = await processes.worker("app.py", "users.py", env={"DOWN": "1"}, **release("users"))
    run = await processes.client().start("sign_up")
    await until_retrying(run)
    await old.terminate()
    await processes.worker("app.py", "accounts.py", **release("accounts"))
    assert await run.result() == "ana"
