"""Answering queries, from warm code or from a replay that is then thrown away."""

import asyncio

from retoma._clock import Clock
from retoma._errors import RetomaError
from retoma._failures import clip
from retoma._replay.checks import answer
from retoma._replay.loop import WorkflowFault
from retoma._wire import write
from retoma._worker.replaying import Replayer
from retoma._worker.runs import Runs
from retoma.v1.worker_service_pb2 import Question, Report, Turn

# A turn in flight is waited for this often, for this long, before history is replayed instead.
_WAITS = 20
_WAIT = 0.005


async def report_for(question: Question, runs: Runs, replayer: Replayer, clock: Clock) -> Report:
    report = Report(run=question.state.run)
    report.answer.id = question.id
    try:
        write(report.answer.result, await _answer(question, runs, replayer, clock))
    except (RetomaError, WorkflowFault) as error:
        report.answer.error.message = clip(str(error), 4000)
    return report


async def _answer(question: Question, runs: Runs, replayer: Replayer, clock: Clock) -> bytes:
    where = question.state
    for _ in range(_WAITS):
        if (instance := runs.settled_instance(where)) is not None:
            return answer(instance, question.name)
        if not runs.is_active(where.run):
            break
        await asyncio.sleep(_WAIT)
    instance = await replayer.rebuild(where)
    try:
        if not instance.ended and (where.inputs or not instance.turns):
            instance.silent = True
            instance.take_turn(Turn(), clock.now(), where.inputs)
        return answer(instance, question.name)
    finally:
        instance.close()
