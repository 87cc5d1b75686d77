"""Answers queries and validations, from cached code or from a replay that is then thrown away."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from retoma._payloads import wire
from retoma._payloads.failures import clip
from retoma._payloads.matching import Matcher
from retoma._payloads.wire import write
from retoma._replay.checks import answer
from retoma._replay.instance import Instance
from retoma._replay.loop.event_loop import WorkflowFault
from retoma._replay.mailbox import Receiver
from retoma._replay.rejections import problems_of
from retoma._replay.specs import SignalSpec
from retoma._replay.turns import take_turn
from retoma._shared.clock import Clock
from retoma._shared.errors import HookClosed, InvalidPayload, QueryFailed, RetomaError, Unavailable
from retoma._worker.registry import Registry
from retoma._worker.replaying import Replayer
from retoma._worker.runs import Runs
from retoma._worker.validation import check, current_signal, mentioned_signal
from retoma.v1.history_pb2 import CHECK_TYPE, KIND_CONTINUE, Start
from retoma.v1.worker_service_pb2 import Activation, Question, Report, Turn

# A turn in flight is waited for this often, for this long, before history is replayed instead.
_WAITS = 20
_WAIT = 0.005
_REMEMBERED = 64


class Questions:
    """Answers the server's questions about runs. It changes no run."""

    def __init__(self, registry: Registry, runs: Runs, replayer: Replayer, clock: Clock) -> None:
        self._registry = registry
        self._runs = runs
        self._replayer = replayer
        self._clock = clock
        # The server repeats a question that takes long, and code that hangs should do so once.
        self._under_way: set[str] = set()
        self._answered: OrderedDict[str, Report] = OrderedDict()

    async def report_for(self, question: Question) -> Report | None:
        """Return the answer, or None if the same question is still being answered."""
        if question.id in self._under_way or question.id in self._answered:
            return self._answered.get(question.id)
        self._under_way.add(question.id)
        report = Report(run=question.state.run)
        reply = report.answer
        reply.id = question.id
        try:
            if not question.HasField("validation"):
                write(reply.result, await self._query(question))
            elif await self._validate(question):
                reply.result.checked = CHECK_TYPE
        except (RetomaError, WorkflowFault) as error:
            reply.error.type, reply.error.message = type(error).__name__, clip(str(error), 4000)
            if isinstance(error, InvalidPayload):
                reply.problems.extend(problems_of(error))
        finally:
            self._under_way.remove(question.id)
        if not wire.text_of(reply.result):  # a query's result may be large
            self._answered[question.id] = report
            if len(self._answered) > _REMEMBERED:
                self._answered.popitem(last=False)
        return report

    async def _query(self, question: Question) -> bytes:
        async with self._as_of(question.state) as instance:
            try:
                given = wire.body_of(question.argument) if question.HasField("argument") else None
                return answer(instance, question.name, given)
            except WorkflowFault as fault:
                self._runs.evict(instance)  # its loop has stopped for good
                raise QueryFailed(f"query {question.name!r} was stopped. {fault}") from None

    async def _validate(self, question: Question) -> bool:
        """Raise if the run would not take the payload. Returns True if it is sure to take it."""
        asked, where, name = question.validation, question.state, question.name
        if asked.step:
            return await self._validate_for_hook(question)
        if asked.wait:
            return await self._validate_for_wait(question)
        if (workflow := self._registry.workflows.get(asked.workflow)) is None:
            return not asked.workflow and self._check(question, self._event_signal(name))
        if name in workflow._signals:
            return self._check(question, workflow._signals[name])
        mentioned = mentioned_signal(workflow, name)
        # A stream of signals keeps its run busy, and must not cost a replay each.
        if (warm := await self._settled(where, 1 if mentioned else _WAITS)) is not None:
            if (signal := current_signal(warm, name)) is not None:
                return self._check(question, signal, warm)
        elif where.run and not mentioned and self._runs.warm_instance(where) is None:
            async with self._copy(where) as copy:
                return self._check(question, current_signal(copy, name), copy)
        self._check(question, mentioned)
        return False

    async def _validate_for_hook(self, question: Question) -> bool:
        step, warm = question.validation.step, self._runs.warm_instance(question.state)
        if warm is not None and step in warm.mailbox.hooks:
            return self._check(question, warm.mailbox.hooks[step], warm)
        async with self._copy(question.state) as copy:
            return self._check(question, copy.mailbox.hooks.get(step), copy)

    async def _validate_for_wait(self, question: Question) -> bool:
        name, number = question.name, question.validation.wait
        warm = await self._settled(question.state)
        to = None if warm is None else warm.mailbox.addressee(name, number)
        if warm is not None and not (isinstance(to, Receiver) and to.has_predicate):
            return self._check_for_wait(question, warm)
        async with self._copy(question.state) as copy:
            return self._check_for_wait(question, copy)

    def _check_for_wait(self, question: Question, instance: Instance) -> bool:
        name, number = question.name, question.validation.wait
        if instance.ended or instance.mailbox.is_over(name, number):
            raise HookClosed(f"run {instance.start.id!r} no longer waits for this signal {name!r}")
        if (to := instance.mailbox.addressee(name, number)) is None:
            return self._check(question, current_signal(instance, name), instance)
        matches = to.matches if isinstance(to, Receiver) else None
        return self._check(question, to.signal, instance, matches)

    def _check(
        self,
        question: Question,
        signal: SignalSpec | None,
        run: Instance | None = None,
        matches: Matcher | None = None,
    ) -> bool:
        if signal is None:
            return False
        name = question.validation.workflow or next(iter(self._registry.workflows))
        scratch = self._replayer.fresh(
            question.state.run, run.start if run else Start(workflow=name)
        )
        scratch.now = scratch.turn_at = self._clock.now()
        return check(scratch, signal, question.validation.payload, matches)

    def _event_signal(self, name: str) -> SignalSpec | None:
        """Return the `Signal` whose schema this worker registered for events of this name."""
        declared = [
            w._signals[name] for w in self._registry.workflows.values() if name in w._signals
        ]
        return self._registry.signals.get(name) or (declared[-1] if declared else None)

    # The run's code

    @asynccontextmanager
    async def _as_of(self, where: Activation) -> AsyncIterator[Instance]:
        """Lend an instance that has seen all that the run had accepted."""
        if (warm := await self._settled(where)) is not None:
            yield warm
        else:
            async with self._copy(where, whole=True) as copy:
                yield copy

    async def _settled(self, where: Activation, tries: int = _WAITS) -> Instance | None:
        for left in reversed(range(tries)):
            if (instance := self._runs.settled_instance(where)) is not None:
                return instance
            if not left or not self._runs.is_active(where.run):
                break
            await asyncio.sleep(_WAIT)
        return None

    @asynccontextmanager
    async def _copy(self, where: Activation, *, whole: bool = False) -> AsyncIterator[Instance]:
        """Replay the history, and feed it the unread inputs in a turn that is never reported.

        With `whole`, raises `Unavailable` if they lead on to the run's next history.
        """
        instance = await self._replayer.rebuild(where)
        try:
            if not instance.ended and (where.inputs or not instance.turns):
                instance.silent, turn = True, Turn()
                take_turn(instance, turn, self._clock.now(), where.inputs)
                if whole and any(event.kind == KIND_CONTINUE for event in turn.record.events):
                    raise Unavailable("the run is about to continue as new: ask again")
            yield instance
        finally:
            instance.close()
