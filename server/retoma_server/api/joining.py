"""Decides whether a call creates a run, restarts its id, or joins the run that has the id."""

import json
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from retoma._payloads import wire
from retoma._shared.errors import (
    RetomaError,
    RunClosed,
    RunExists,
    RunNotFound,
    Unavailable,
)
from retoma.v1.history_pb2 import CHECK_TYPE, Payload, Record, Start
from retoma_server.api.updating import Updating
from retoma_server.api.validating import Validating
from retoma_server.core import repeats
from retoma_server.core.decision import Decision
from retoma_server.core.reopening import Join, Look
from retoma_server.core.run import Run
from retoma_server.core.starting import Create
from retoma_server.engine.engine import Engine
from retoma_server.parsing import parsing
from retoma_server.store.base import Found


@dataclass(slots=True)
class CreateForCall(Create):
    """Creates a run for a call, and records which call that was."""

    request_id: str = ""
    # The arguments as the caller gave them, before each was stamped with its parameter's name.
    as_sent: Sequence[Payload] = ()
    # The id follows from the request id, so only a repeat of the call can find it in use.
    has_generated_id: bool = False
    restarts: bool = False
    # The dedupe key of a restart that has a key and no message. Its execution keeps it.
    restart_key: str = ""

    def __post_init__(self) -> None:
        self.dedupe_key = self.request_id and _call_key(self.request_id)

    @property
    def joined_key(self) -> str:
        """Return the dedupe key of an execution that this call found open, and did not restart."""
        return f"joined:{self.request_id}"

    @property
    def message_keys(self) -> set[str]:
        """Return the dedupe keys of the call's signal or update, or else of its own key."""
        if self.restart_key:
            return {self.restart_key, repeats.lasting(self.restart_key)}
        if (send := self.signal) is not None:
            return {send.dedupe_key, send.lasting_key} - {""}
        return set() if self.update is None else {self.update.dedupe_key}

    def has_made(self, execution: "Existing") -> bool:
        if self.has_generated_id:
            return not execution.is_restart
        return execution.was_created_by(self.request_id)

    def apply(self, decision: Decision) -> bool:
        created = Create.apply(self, decision)
        for dedupe_key in sorted(self.message_keys) if created and self.restart_key else ():
            decision.run.remember(dedupe_key)
        if created and self.request_id:
            decision.run.change().records[0].events[0].request_id = self.request_id
        return created


class Existing(NamedTuple):
    """Describes the run that already has the id which a call asks for."""

    found: Found
    start: Start
    request_id: str

    @property
    def key(self) -> bytes:
        return self.found.key

    @property
    def is_restart(self) -> bool:
        return self.start.HasField("previous")

    def was_created_by(self, request_id: str) -> bool:
        return bool(request_id) and request_id == self.request_id


class Joining:
    """Creates a run for a call, or joins the run that has the same id and input."""

    def __init__(self, engine: Engine, validating: Validating, updating: Updating) -> None:
        self._engine = engine
        self._validating = validating
        self._updating = updating

    async def create_or_join(
        self,
        key: bytes,
        create: CreateForCall,
        misfit: RetomaError | None,
        size: int,
        may_speculate: bool = False,
    ) -> Existing | None:
        """Create the run, or return the execution of its id that the call belongs to."""
        engine, start = self._engine, create.start
        while misfit or not await engine.apply(key, create, size=size, may_speculate=may_speculate):
            latest = await self._require_existing(start, misfit)
            try:
                if (own := await self._meet(create, latest, misfit)) is not None:
                    return own
            except Unavailable:
                raise
            except RetomaError:
                # A restart since it was found has taken the keys that tell a repeat.
                if (await self._require_existing(start, misfit)).key == latest.key:
                    raise
        return None

    async def join_existing(self, create: CreateForCall) -> Existing:
        """Find the run that has the id, and refuse the call unless it has the same input."""
        return await self._join(create, await self._require_existing(create.start, None), None)

    async def made_by(self, namespace: str, run_id: str, request_id: str) -> Existing | None:
        """Return the execution of an id that the call with this request id created, if any."""
        if not request_id or (latest := await self._find(namespace, run_id)) is None:
            return None
        if latest.was_created_by(request_id):
            return latest
        if not (await self._engine.apply(latest.key, Look([_call_key(request_id)]))).is_repeat:
            return None
        return await self._own_execution(CreateForCall(latest.start, request_id=request_id), latest)

    async def _meet(
        self, create: CreateForCall, latest: Existing, misfit: RetomaError | None
    ) -> Existing | None:
        """Return the execution that the call belongs to, or None if it should try to create one."""
        if not (create.restarts or latest.is_restart):
            return await self._join(create, latest, misfit)
        keys = {create.dedupe_key, *create.message_keys} - {""}
        seen = await self._engine.apply(latest.key, Look(keys))
        if seen.is_replaced:
            return None
        if seen.dedupe_keys or create.has_generated_id or create.has_made(latest):
            return await self._repeat(create, latest, seen.dedupe_keys)
        if not create.restarts:
            return await self._join(create, latest, misfit)
        if seen.state.closed_at:
            if misfit is not None:
                raise misfit
            create.take_over(latest.key, seen.state, seen.version or -1)
        elif Run(latest.key, seen.state).settled or (create.update and seen.state.cancel_stage):
            raise Unavailable(f"run {create.start.id!r} is still cleaning up: try again shortly")
        elif create.restart_key:  # to join would use up the key, for a run that never began
            raise RunExists(
                f"run {create.start.id!r} is still open, and was not started under this key: "
                "repeat the call once it has ended"
            )
        else:
            with suppress(RunClosed):  # it has just ended, so the message is for the next
                return await self._join(create, latest, misfit)
        return None

    async def _join(
        self, create: CreateForCall, existing: Existing, misfit: RetomaError | None
    ) -> Existing:
        start, join = create.start, Join(create.dedupe_key, create.joined_key)
        if difference := await _difference(create, existing.start):
            raise misfit or id_taken(start.id, difference)
        if (send := create.signal) is not None:
            # This run may be waiting for another type than a new one would read. So a copy takes
            # its verdict, in case the call goes on to create one.
            send = replace(send)
            await self._validating.signal(start.namespace, existing.found, send)
            await self._engine.apply(existing.key, send)
        elif create.update is not None:
            await self._updating.send(existing.key, create.update)
        elif create.restarts and create.dedupe_key:
            await self._engine.apply(existing.key, join)
        elif create.attach is not None and create.dedupe_key:  # it waits, and so may reconnect
            with suppress(RunClosed):
                await self._engine.apply(existing.key, join)
        return existing

    async def _repeat(self, create: CreateForCall, latest: Existing, seen: Set[str]) -> Existing:
        """Find the execution of a call that was made before, unless it now has other values."""
        send, update = create.signal, create.update
        if create.message_keys and seen == {create.dedupe_key}:
            raise repeats.other_values()
        if update is not None and update.dedupe_key in seen:
            key, _ = await self._updating.send(latest.key, update)  # which only checks a repeat
            own = await self._read(latest.found._replace(key=key)) or _deleted(create)
        else:
            if send is not None and seen:
                with suppress(RunClosed):  # the keys have just moved on to a restart
                    await self._engine.apply(latest.key, send)  # which only checks a repeat
            own = await self._own_execution(create, latest)
        if difference := await _difference(create, own.start):
            if create.has_made(own) or not (update or (send and send.key)):
                raise repeats.other_values()
            # A message's own key makes a repeat of any other restart, whatever its input.
            if not create.restarts or create.start.workflow != own.start.workflow:
                raise id_taken(create.start.id, difference)
        return own

    async def _own_execution(self, create: CreateForCall, latest: Existing) -> Existing:
        """Go back through an id's executions to the one that this call created or joined."""
        send = create.signal
        mark = (create.restart_key or create.joined_key) if send is None else send.dedupe_key
        execution = latest
        while not create.has_made(execution):
            seen = await self._engine.apply(execution.key, Look([mark, repeats.reused_key(mark)]))
            if seen.dedupe_keys == {mark}:
                break
            earlier = execution.found._replace(key=seen.state.predecessor)
            execution = await self._read(earlier) or _deleted(create)
        return execution

    async def _require_existing(self, start: Start, misfit: RetomaError | None) -> Existing:
        if (existing := await self._find(start.namespace, start.id)) is None:
            raise misfit or Unavailable(f"run {start.id!r} was being deleted: try again")
        return existing

    async def _find(self, namespace: str, run_id: str) -> Existing | None:
        found = await self._engine.store.runs.find(namespace, run_id)
        return None if found is None else await self._read(found)

    async def _read(self, found: Found) -> Existing | None:
        if not (first := await self._engine.store.runs.history(found.key, 0, 1)):
            return None
        created = Record.FromString(first[0]).events[0]
        return Existing(found, created.start, created.request_id)


def id_taken(run_id: str, difference: str) -> RunExists:
    return RunExists(f"run {run_id!r} exists already, with {difference}: choose another id")


def _call_key(request_id: str) -> str:
    """Return the dedupe key of a call that created an execution, or joined one."""
    return repeats.lasting(f"call:{request_id}")


def _deleted(create: CreateForCall) -> NoReturn:
    raise RunNotFound(
        f"this call was made before, and its execution of run {create.start.id!r} has been "
        "deleted since: to start another, make the call with a new request id or key"
    )


async def _difference(create: CreateForCall, stored: Start) -> str:
    """Say how a stored start differs from the call's, if it does."""
    start = create.start
    if stored.workflow != start.workflow:
        return f"workflow {stored.workflow}"
    # A deploy may have reordered the parameters since this very call was first made.
    is_same = await _same(stored.args, start.args) or await _same(
        stored.args, create.as_sent or start.args
    )
    return "" if is_same and stored.fork.source_id == start.fork.source_id else "another input"


async def _same(stored: Sequence[Payload], given: Sequence[Payload]) -> bool:
    """Return whether two inputs are equal: by name if both have names, else by position."""
    if len(stored) != len(given):
        return False
    names = [sorted(arg.name for arg in args) for args in (stored, given)]
    if names[0] == names[1] and all(names[0]):
        stored, given = (sorted(args, key=lambda arg: arg.name) for args in (stored, given))
    return all([await _same_value(*pair) for pair in zip(stored, given, strict=True)])


async def _same_value(one: Payload, other: Payload) -> bool:
    # Only an SDK that had the type sends traits, so others' lack of them is no difference.
    if one.checked == other.checked == CHECK_TYPE and one.traits != other.traits:
        return False
    if wire.is_opaque(one) or wire.is_opaque(other):
        return (wire.bytes_of(one), one.encoding, wire.text_of(one)) == (
            wire.bytes_of(other),
            other.encoding,
            wire.text_of(other),
        )
    if (text := wire.text_of(one)) == (other_text := wire.text_of(other)):
        return True
    return await parsing(_canonical, text) == await parsing(_canonical, other_text)


def _canonical(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except ValueError:
        return text
