"""Instants and firings, with no store."""

from datetime import UTC, datetime
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest

from retoma import InvalidArgument
from retoma.v1.run_service_pb2 import OVERLAP_SKIP, ScheduleRequest
from retoma.v1.storage_pb2 import ScheduleState
from retoma_server.core import cron, schedules


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def defined(expression, now, state=None):
    state = state or ScheduleState()
    wanted = ScheduleRequest(id="s", cron=expression, timezone="UTC", overlap=OVERLAP_SKIP)
    schedules.define(state, wanted, at(now))
    return state


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        # New York's clocks go from 02:00 to 03:00 at 07:00 UTC on 14 March.
        ("30 2 * * *", "2027-03-13 12:00", ["2027-03-14 07:00", "2027-03-15 06:30"]),
        ("0,30 2,3 * * *", "2027-03-14 06:00", ["2027-03-14 07:00", "2027-03-14 07:30"]),
        # They go from 02:00 back to 01:00 at 06:00 UTC on 7 November.
        ("30 1 * * *", "2027-11-06 12:00", ["2027-11-07 05:30", "2027-11-08 06:30"]),
        ("30 1 * * *", "2027-11-07 06:10", ["2027-11-08 06:30"]),
        ("30 * * * *", "2027-11-07 05:00", ["2027-11-07 05:30", "2027-11-07 06:30"]),
        ("@daily", "2027-01-01 05:00", ["2027-01-02 05:00"]),
        ("0 0 29 2 *", "2027-01-01 00:00", ["2028-02-29 05:00", "2032-02-29 05:00"]),
    ],
)
def test_instants(expression, after, expected):
    found = cron.instants(expression, "America/New_York", at(after))
    assert list(islice(found, len(expected))) == [at(text) for text in expected]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"])
@pytest.mark.parametrize("expression", ["15 2 * * *", "@daily", "30 23 * * *"])
def test_a_daily_time_comes_365_times_in_a_year_of_clock_changes(zone, expression):
    year = list(islice(cron.instants(expression, zone, at("2027-01-01")), 366))
    assert year[-1] - year[0] == 365 * 86400
    for earlier, later in pairwise(year):
        assert next(cron.instants(expression, zone, earlier)) == later


@pytest.mark.parametrize(
    ("zone", "eve"),
    [
        *[("Pacific/Chatham", eve) for eve in ("2027-04-03", "2027-09-25")],
        *[("Australia/Lord_Howe", eve) for eve in ("2027-04-03", "2027-10-02")],
        *[("America/Santiago", eve) for eve in ("2027-04-03", "2027-09-04")],
        *[("Antarctica/Troll", eve) for eve in ("2027-03-27", "2027-10-30")],
    ],
)
@pytest.mark.parametrize("hours", [(3,), (0, 2), (1, 23)])
def test_a_wildcard_follows_the_wall_clock_through_odd_changes(zone, eve, hours):
    span = range(int(at(eve)) + 300, int(at(eve)) + 3 * 86400, 300)
    walls = {instant: datetime.fromtimestamp(instant, ZoneInfo(zone)) for instant in span}
    assert len({wall.utcoffset() for wall in walls.values()}) == 2
    expected = [it for it, wall in walls.items() if wall.hour in hours and wall.minute % 25 == 0]
    expression = f"*/25 {','.join(map(str, hours))} * * *"
    assert list(islice(cron.instants(expression, zone, at(eve)), len(expected))) == expected
    for earlier, later in pairwise(expected):
        assert next(cron.instants(expression, zone, earlier)) == later


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("daily", "Did you mean '@daily'"),
        ("@hourley", "Did you mean '@hourly'"),
        ("0 9 * *", "has 4 fields, and needs 5"),
        ("0 0 9 * * *", "has 6 fields"),
        ("0 24 * * *", "bad hour field: use 0 to 23"),
        ("*/0 * * * *", "bad minute"),
        ("0 9 * * MONDAY", "SUN to SAT"),
        ("0 9 30 2 *", "bad day-of-month"),
        ("0 9 * * 1#2/3", "bad day-of-week"),
        ("0 9 */31 * 1#5", "never comes due"),
    ],
)
def test_a_bad_expression_is_explained(text, said):
    with pytest.raises(InvalidArgument, match=said):
        cron.check_cron(text, at("2027-01-01"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Europe/Berln", "Did you mean 'Europe/Berlin'"),
        ("new york", "Did you mean 'America/New_York'"),
        ("utc", "Did you mean 'UTC'"),
        *[(text, "IANA name") for text in ("Europe", "localtime", "+02:00", "../UTC", "A" * 400)],
    ],
)
def test_a_bad_zone_is_explained(text, said):
    with pytest.raises(InvalidArgument, match=said):
        cron.check_timezone(text)


@pytest.mark.parametrize("minutes", [0, 1, 999, 1000, 1001, 2500])
def test_after_an_outage_the_latest_instant_fires_and_the_others_are_counted(minutes):
    state = defined("* * * * *", "2027-01-01 00:00:30")
    latest = at("2027-01-01 00:01") + 60 * minutes
    while not state.HasField("pending"):
        schedules.come_due(state, latest + 5, last_is_open=False)
    assert at(state.pending.run_id.removeprefix("s-")) == latest
    assert (state.described.started, state.described.missed) == (1, minutes)
    assert state.described.next_at == latest + 60


@pytest.mark.parametrize("expression", ["@hourly", "@daily"])
def test_an_instant_that_has_come_survives_an_update(expression):
    state = defined(expression, "2027-01-01 01:00:01", defined("@hourly", "2027-01-01 00:30"))
    schedules.come_due(state, at("2027-01-01 01:00:02"), last_is_open=False)
    assert state.pending.run_id == "s-2027-01-01T01:00:00Z"


def test_a_clock_that_steps_back_repeats_no_instant():
    state = defined("@hourly", "2027-01-01 00:30")
    schedules.come_due(state, at("2027-01-01 01:00"), last_is_open=False)
    schedules.pause(state)
    schedules.resume(state, at("2027-01-01 00:50"))
    assert state.described.next_at == at("2027-01-01 02:00")
