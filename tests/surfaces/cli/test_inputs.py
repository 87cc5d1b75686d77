"""`retoma show --step` prints an activity's whole input, and `start` takes a priority."""

import json

from tests.features.workflows.test_large_inputs import LISTS, note, notes


async def test_a_steps_input_and_a_runs_priority_are_shown(served, retoma):
    await served.worker(notes, note)
    await retoma("start", "notes", "--id=n", "--priority=2", "--fairness-key=acme", "--wait")
    assert json.loads((await retoma("show", "n", "--step=5")).out) == [LISTS[4], 4]
    shown = json.loads((await retoma("show", "n", "--json")).out)
    assert (shown["priority"], shown["fairness_key"]) == (2, "acme")
    assert "no step 9" in (await retoma("show", "n", "--step=9")).err
