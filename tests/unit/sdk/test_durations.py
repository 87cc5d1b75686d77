from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retoma._shared.durations import MAX_SECONDS, describe, seconds
from retoma._shared.errors import InvalidArgument
from retoma._shared.sizes import byte_count

ACCEPTED = {
    0: 0, 30: 30, 0.25: 0.25, timedelta(days=2): 172800, Decimal("1.5"): 1.5,
    "30": 30, " 1.5 ": 1.5, "1e3": 1000, "2 days": 172800, "2d": 172800, "1h 30m": 5400,
    "1h30m": 5400, "1H 30M": 5400, "1.5 Hours": 5400, "1.1h": 3960, "500ms": 0.5, ".5s": 0.5,
    "5 min.": 300, "1 hour, 2 minutes and 3 seconds": 3723, "2\N{NO-BREAK SPACE}weeks\n": 1209600,
    "PT30S": 30, "PT5M": 300, "P1DT2H3M4.5S": 93784.5, "p2w": 1209600,
}  # fmt: skip
REFUSED = {
    "ambiguous": ["1 month", "2y", "P1M", "P1Y2D", "1:30", "1,500", "1,5h", "1h 30", "1h 2h", "3M"],
    "negative": [-1, -0.001, "-5s", timedelta(seconds=-1), float("-inf")],
    "not a number": [float("nan")],
    "100 years": [float("inf"), MAX_SECONDS + 1, "36600 days", "1e999", 10**5000, timedelta.max],
    "not a duration": [True, None, b"5", "", "soon", "nan", "inf", "P", "PT", "1h -5m", "1.2.3s"],
    "unknown unit 'fortnights'": ["2 fortnights"],
    "longer than": ["1" * 10_000],
}


@pytest.mark.parametrize("value", ACCEPTED)
def test_durations_as_people_write_them(value):
    assert seconds(value) == ACCEPTED[value]
    assert type(seconds(value)) is float


@pytest.mark.parametrize("reason", REFUSED)
def test_unclear_durations_are_refused_by_name(reason):
    for value in REFUSED[reason]:
        with pytest.raises(InvalidArgument, match=f"^timeout .*{reason}") as caught:
            seconds(value, "timeout")
        assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        (0, "0s"), (0.0004, "0.4ms"), (0.25, "250ms"), (0.9999, "1s"), (1.5, "1.5s"), (59.99, "1m"),
        (90, "1m 30s"), (3599.9, "1h"), (5400, "1h 30m"), (86399, "1d"), (183600, "2d 3h"),
    ],
)  # fmt: skip
def test_describe(amount, text):
    assert describe(amount) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(0.001, MAX_SECONDS))
def test_a_description_reads_back_closely(amount):
    assert seconds(describe(amount)) == pytest.approx(amount, rel=0.025)


def test_a_size_with_a_fraction_is_exact():
    assert byte_count("4.1MB", "it") == 4_100_000
