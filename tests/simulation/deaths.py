"""Who paid for the death of a worker, checked against what that worker held and how it died."""

from dataclasses import dataclass, field
from typing import NamedTuple

from retoma.v1 import history_pb2 as history

_ATTEMPTED = (history.KIND_ACTIVITY, history.KIND_INLINE)
_ENDINGS = (history.KIND_ATTEMPT_FAILED, history.KIND_RESULT)


class Attempt(NamedTuple):
    run: bytes
    generation: int
    step: int
    number: int


@dataclass
class _Step:
    """The failed attempts of one step."""

    name: str
    workflow: str
    command: history.Event
    lost: list[Attempt] = field(default_factory=list)
    # Those that the server has named as the cause of their worker's death.
    blamed: list[Attempt] = field(default_factory=list)
    # How many failed by themselves, and how many attempts there were in all.
    failures: int = 0
    attempts: int = 0
    gave_up: bool = False


def check_charges(witness, steps):
    """A lost attempt is free, until its step is blamed for a death. Then all before it count."""
    for step in steps:
        most = step.command.options.retry.attempts
        for attempt in step.blamed:
            problem = f"{step.name} was blamed at attempt {attempt.number}"
            witness.require(attempt != step.lost[0], "promise 6", f"{problem}, for its first death")
            killer = witness.killers.get(witness.workers[attempt], attempt.run)
            witness.require(killer == attempt.run, "promise 6", f"{problem}, for another's doing")
        charged = step.lost.index(step.blamed[-1]) + 1 if step.blamed else 0
        used = step.failures + (len(step.lost) if most == 1 else charged)
        tally = f"{step.name} had {step.attempts} attempts, and used {used} of its {most}"
        if step.gave_up and not step.command.options.shielded:
            witness.require(used >= most, "promise 6", f"{tally}: it gave up too early")
        # Every attempt but a lost one counts, and at most once means at most once.
        counted = step.attempts - (0 if most == 1 else len(step.lost))
        witness.require(not most or counted <= most, "promise 2", f"{tally}: it went on too long")


def steps_of(witness):
    """Gather what became of the attempts of every activity and inline step."""
    steps = {}
    for key, records in witness.histories.items():
        for event in (event for record, _ in records for event in record.events):
            if event.kind == history.KIND_CREATED:
                generation = event.start.generation, event.start.previous.records
            elif event.kind in _ATTEMPTED:
                state = witness.states()[key]
                name = f"step {event.step} of run {state.id}"
                steps[key, generation, event.step] = _Step(name, state.workflow, event)
            elif event.kind in _ENDINGS and not event.inherited:
                step = steps.get((key, generation, event.step))
                if step is not None:
                    _add(step, Attempt(key, generation, event.step, event.attempt), event)
    return list(steps.values())


def _add(step, attempt, event):
    failure = event.failure
    step.attempts = max(step.attempts, attempt.number)
    if failure.reason or not failure.type:
        return
    if failure.type != "WorkerLost":
        step.failures += 1
    else:
        step.lost.append(attempt)
        if "kills the workers" in failure.message:
            step.blamed.append(attempt)
    step.gave_up |= event.kind == history.KIND_RESULT and failure.type != "FatalError"
