"""What follows from a commit: mail, timers, hints, outcomes and metrics."""

from typing import TYPE_CHECKING

from retoma.v1.history_pb2 import Status
from retoma.v1.storage_pb2 import Hints, Mail, Message
from retoma.v1.worker_service_pb2 import Activation, Stop, Task
from retoma_server.core import lanes
from retoma_server.core.decision import Decision
from retoma_server.core.run import TURN, Changes, Run
from retoma_server.engine.jobs import Job
from retoma_server.engine.sessions import put_in

if TYPE_CHECKING:
    from retoma_server.engine.engine import Engine

_STATUS_LABELS = {number: name.removeprefix("STATUS_").lower() for name, number in Status.items()}


class Effects:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def changed(self, run: Run, changes: Changes) -> None:
        """The changes are committed."""
        engine = self._engine
        engine.timers.changed(run, changes)
        engine.gates.changed(run, changes)
        for lane in {item.lane for item in changes.items.values() if item.lane}:
            if lane.startswith(lanes.GATE):
                engine.gates.look_soon()
                engine.hints.send(Hints(lanes=[lanes.GATE]))
            elif lane.startswith(lanes.SUSPECT):
                engine.probation.look_soon()
                engine.hints.send(Hints(lanes=[lanes.SUSPECT]))
            elif lane.startswith((lanes.TURN, lanes.INLINE, lanes.ACTIVITY)):
                engine.dispatcher.queued_in([lane])
                engine.hints.send(Hints(lanes=[lane]))
        if changes.chunks:
            engine.followers.changed(run, changes)
        if changes.messages:
            engine.courier.carry(run.key, changes.messages, fresh=True)
        if not run.version:
            engine.metrics.runs_started.inc()
        if run.settled:
            engine.outcomes.settled(run, changes)
            if engine.directory.peers:
                engine.hints.send(Hints(settled=[run.key]))
            if run.closed:
                engine.metrics.runs_ended.labels(_STATUS_LABELS[run.state.status]).inc()
        for observer in engine.on_change:
            observer(run, changes)

    def decided(self, job: Job, decision: Decision) -> None:
        """The decision is committed: send its mail."""
        engine = self._engine
        for worker, mail in decision.mail:
            session = engine.dispatcher.sessions.get(worker)
            if type(mail) is Stop and session is not None:
                session.release(mail.run, mail.step)
                engine.dispatcher.room_freed()
            if job.reply is not None and job.reply[0] == worker:
                put_in(job.reply[1](), mail)
                continue
            if session is not None:
                session.post(mail)
                if session.usable:
                    continue
            # The worker polls another server, or may by now.
            if isinstance(mail, Stop):
                engine.hints.send(Hints(mail=[Mail(worker=worker, run=mail.run, stop=mail)]))
            else:
                engine.hints.send(Hints(mail=[Mail(worker=worker, run=mail.run, step=_step(mail))]))

    def send_ahead(self, worker: str, activation: Activation) -> bool:
        """False if the worker does not poll this server."""
        session = self._engine.dispatcher.sessions.get(worker)
        if session is None or not session.usable:
            return False
        session.post(activation)
        return True

    def undone(self, decision: Decision) -> None:
        """The decision did not commit, or nobody knows whether it did."""
        engine = self._engine
        for worker, mail in decision.mail:
            session = engine.dispatcher.sessions.get(worker)
            if session is not None and not isinstance(mail, Stop):
                session.release(mail.run, _step(mail))

    def found(self, key: bytes, messages: list[tuple[int, Message]]) -> None:
        """A loaded run has undelivered messages, which must go before any that it sends now."""
        self._engine.courier.carry(key, messages)

    def committed(self, decisions: int, seconds: float, conflicts: int, age: float) -> None:
        """`age` is that of the oldest decision, which may have waited for an earlier commit."""
        engine = self._engine
        engine.metrics.commit_seconds.observe(seconds)
        engine.metrics.decisions.inc(decisions)
        if conflicts:
            engine.metrics.conflicts.inc(conflicts)
        engine.dispatcher.committed(age)


def _step(mail: Activation | Task) -> int:
    return mail.step if isinstance(mail, Task) else TURN
