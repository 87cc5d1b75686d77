"""The timer wheel obeys its clock, and not the event loop's alarms."""

import asyncio
from types import SimpleNamespace

from retoma_server.engine.services.wheel import TimerWheel
from tests.support.waiting import until


async def test_an_early_alarm_fires_nothing_and_a_moved_item_fires_once():
    clock, fired = SimpleNamespace(now=lambda: 100.0), []
    wheel = TimerWheel(clock, fired.append)
    wheel.add(b"moved", 1, 100.0001)
    wheel.add(b"moved", 1, 100.002)
    wheel.offer(b"moved", 1, 100.0)
    wheel.add(b"removed", 1, 100.001)
    wheel.remove(b"removed", 1)
    await asyncio.sleep(0.02)  # its alarms ring, while its clock stands still
    assert fired == []
    clock.now = lambda: 100.01
    await until(lambda: fired)
    assert fired == [{b"moved"}] and len(wheel) == 0
