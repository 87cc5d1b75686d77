"""The benchmark's workflows on Temporal, and the worker that runs them."""

import asyncio
import sys
import time
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from .. import probe

QUEUE = "bench"
HEARTBEAT = timedelta(milliseconds=100)


@activity.defn
async def add_one(number: int) -> int:
    return number + 1


@activity.defn
async def read_clock() -> float:
    return time.time()


@activity.defn
async def hang(leaf: str) -> None:
    async def beat():  # A cancel reaches an activity only in the answer to a heartbeat.
        while True:
            activity.heartbeat()
            await asyncio.sleep(HEARTBEAT.total_seconds())

    beating = asyncio.create_task(beat())
    try:
        await probe.hang(leaf)
    finally:
        beating.cancel()


def step(function, *args):
    timeout = timedelta(minutes=10)
    return workflow.execute_activity(function, args=args, start_to_close_timeout=timeout)


@workflow.defn(name="three_steps")
class ThreeSteps:
    @workflow.run
    async def run(self, number: int) -> int:
        for _ in range(3):
            number = await step(add_one, number)
        return number


@workflow.defn(name="many_steps")
class ManySteps:
    @workflow.run
    async def run(self, steps: int) -> int:
        number = 0
        for _ in range(steps):
            number = await step(add_one, number)
        return number


@workflow.defn(name="approval")
class Approval:
    answer = None

    @workflow.signal
    def approve(self, number: int) -> None:
        self.answer = number

    @workflow.run
    async def run(self, number: int) -> int:
        await workflow.wait_condition(lambda: self.answer is not None, timeout=timedelta(days=2))
        return await step(add_one, number + self.answer)


@workflow.defn(name="timer")
class Timer:
    @workflow.run
    async def run(self, due: float) -> list[float]:
        seconds = due - workflow.time()
        if seconds > 0:
            await workflow.sleep(seconds)
        return [seconds, await step(read_clock)]


@workflow.defn(name="parent")
class Parent:
    @workflow.run
    async def run(self, leaf: str) -> None:
        await workflow.execute_child_workflow(Child.run, leaf)


@workflow.defn
class Child:
    @workflow.run
    async def run(self, leaf: str) -> None:
        await workflow.execute_child_workflow(Grandchild.run, leaf)


@workflow.defn
class Grandchild:
    @workflow.run
    async def run(self, leaf: str) -> None:
        await step(hang, leaf)


async def work(address):
    await Worker(
        await Client.connect(address),
        task_queue=QUEUE,
        workflows=[ThreeSteps, ManySteps, Approval, Timer, Parent, Child, Grandchild],
        activities=[add_one, read_clock, hang],
        workflow_runner=UnsandboxedWorkflowRunner(),
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(32),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(32),
        max_cached_workflows=2000,  # Room for every sleeper of workload E.
        default_heartbeat_throttle_interval=HEARTBEAT,
        max_heartbeat_throttle_interval=HEARTBEAT,
    ).run()


if __name__ == "__main__":
    uvloop.run(work(sys.argv[1]))
