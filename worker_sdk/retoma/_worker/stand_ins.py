"""Takes large reports apart, and makes small ones stand in for those that a proxy refuses."""

from retoma._payloads.failures import error_message
from retoma._shared.errors import PayloadTooLarge
from retoma._shared.room import ended_by_turn
from retoma.v1.history_pb2 import Event, Failure
from retoma.v1.worker_service_pb2 import Held, Report


def ended_by(report: Report) -> list[Held]:
    """List the turn and the attempts that take no more of the worker's room after this report."""
    if report.HasField("turn"):
        steps = ended_by_turn(report.turn.record.events)
    else:
        steps = [report.outcome.step] if report.HasField("outcome") else []
    return [Held(run=report.run, step=step) for step in steps]


def result_alone(run: bytes, result: Event) -> Report:
    """Return the report of a result that is not piggybacked on a turn."""
    report = Report(run=run)
    report.outcome.step, report.outcome.claim = result.step, result.claim
    report.outcome.result.CopyFrom(result.payload)
    report.outcome.usage.extend(result.usage)
    return report


def results_in(report: Report) -> list[Report]:
    """Return a report for each result that is piggybacked on a turn. Each may yet fit by itself."""
    return [result_alone(report.run, event) for event in report.turn.record.events if event.claim]


def stand_in_for(report: Report, refusal: PayloadTooLarge) -> Report:
    """Return a report that fails only the step or query at fault, or blocks only its run."""
    small, size = Report(id=report.id, run=report.run), report.ByteSize()
    match report.WhichOneof("body"):
        case "turn":
            # With no record, the turn is refused and taken again: this time without its results.
            small.turn.claim = report.turn.claim
            if not any(event.claim for event in report.turn.record.events):
                message = f"The run's next turn is {size:,} bytes, and {refusal}."
                small.turn.blocked.CopyFrom(Failure(type="Blocked", message=message))
        case "answer":
            error = PayloadTooLarge(f"the answer is {size:,} bytes, and {refusal}")
            small.answer.id = report.answer.id
            small.answer.error.CopyFrom(error_message(error))
        case "outcome" if report.outcome.HasField("progress"):
            small.outcome.CopyFrom(report.outcome)
            small.outcome.ClearField("progress")
        case kind:
            attempt = report.outcome if kind == "outcome" else report.emission
            what = "result" if kind == "outcome" else "output"
            outcome = small.outcome
            outcome.step, outcome.claim, outcome.fatal = attempt.step, attempt.claim, True
            outcome.failure.type = PayloadTooLarge.__name__
            outcome.failure.message = f"the step's {what} is {size:,} bytes, and {refusal}"
            outcome.usage.extend(report.outcome.usage)
    return small
