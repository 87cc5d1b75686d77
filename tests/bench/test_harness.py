"""The harness must not flatter a system. Nothing here is timed, and no peer is installed."""

import asyncio

import pytest

from . import report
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
