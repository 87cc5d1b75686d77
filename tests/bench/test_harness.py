"""The harness must not flatter a system. Nothing here is timed, and no peer is installed."""

import asyncio
from xml.etree import ElementTree

import pytest

from . import chart, report
from . import passes as passing
from .adapters import Target
from .measuring import Trial, WrongResult, percentile
from .workloads import WORKLOADS


class OffByOne:
    async def execute(self, workflow, argument):
        return argument + 2


@pytest.mark.parametrize("name", ["A", "B", "C"])
def test_a_wrong_result_fails_the_workload(name):
    with pytest.raises((WrongResult, ExceptionGroup)) as caught:
        asyncio.run(WORKLOADS[name].run(Trial(OffByOne(), Target("retoma"), count=5)))
    assert caught.type is WrongResult or caught.group_contains(WrongResult)


def test_percentiles_are_measured_values():
    assert [percentile(range(200, 0, -1), percent) for percent in (50, 99)] == [100, 198]
    assert percentile([7], 99) == 7


def passes(*figures):
    return [{"figures": each} for each in figures]


def test_ratios_compare_medians_with_retoma():
    summary = report.summarise(
        {
            "retoma": passes({"A": 100}, {"A": 900}, {"A": 200}),
            "peer": passes({"A": 50}, {"A": 10}, {"A": 60}),
        }
    )
    assert summary["ratios"] == {"peer": {"A": 0.25}}
    assert report.table(summary).splitlines()[1].split() == ["A", "200", "50", "(0.25x)"]


def test_a_figure_missing_from_one_pass_is_not_reported():
    summary = report.summarise({"peer": passes({"A": 1, "B": 2}, {"A": 3})})
    assert summary["medians"] == {"peer": {"A": 2}}


def test_a_failed_workload_loses_only_its_own_figures(monkeypatch):
    starts = []

    def fails_at_b(_system, turns, _quick):
        starts.append(names := [turn.name for turn in turns])
        done = dict.fromkeys(names[: names.index("B")] if "B" in names else names, 1)
        return {"figures": done, "seconds": done}, "broken" if "B" in names else None

    monkeypatch.setattr(passing, "run_on_fresh_system", fails_at_b)
    turns = passing.plan("retoma", ["A", "B", "C", "idle"], quick=True)
    outcome = passing.measure("retoma", turns, quick=True)
    assert starts == [["A", "B", "C"], ["C"], ["idle"]]
    assert list(outcome["figures"]) == ["A", "C", "idle"]
    assert outcome["errors"] == {"B": "broken"}


def test_bars_are_in_proportion_and_a_missing_figure_has_none():
    medians = {"retoma": {"A runs/s": 1000}, "restate": {"A runs/s": 250}, "dbos": {}}
    bars = ElementTree.fromstring(chart.draw(medians)).findall("{*}rect")
    longest, quarter = (float(bar.get("width")) for bar in bars)
    assert longest == 4 * quarter
