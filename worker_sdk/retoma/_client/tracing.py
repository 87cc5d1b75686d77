"""Makes OpenTelemetry spans, once the application has set a tracer provider.

A run's context is stored with it, so the trace holds across processes and days. Workflow code makes
no spans, so replay repeats none.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from retoma.v1.history_pb2 import Start
from retoma.v1.worker_service_pb2 import Task

_HEADER = "traceparent"


def enabled() -> bool:
    # Never imported here: an application that has not imported it pays nothing.
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def current_parent() -> str:
    """Return the caller's span, as a W3C `traceparent`."""
    return _parent_of(None) if enabled() else ""


class RunSpan:
    """Covers a run's first turn, and is the parent of all its steps."""

    def __init__(self, start: Start) -> None:
        from opentelemetry import trace

        self._span = trace.get_tracer("retoma").start_span(
            f"workflow {start.workflow}",
            _context_of(start.trace),
            attributes={"retoma.run_id": start.id, "retoma.namespace": start.namespace},
        )
        self.parent = _parent_of(trace.set_span_in_context(self._span))

    def finish(self, committed: bool) -> None:
        """End the span if the turn committed.

        A refused turn is taken again, so its span is never exported.
        """
        if committed:
            self._span.end()


@contextmanager
def attempt_span(task: Task) -> Iterator[None]:
    from opentelemetry import trace

    attributes: dict[str, Any] = {
        "retoma.run_id": task.run_id,
        "retoma.step": task.step,
        "retoma.attempt": task.attempt,
    }
    with trace.get_tracer("retoma").start_as_current_span(
        f"activity {task.name}",
        _context_of(task.trace),
        attributes=attributes,
        # An exception's message may quote a payload.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except BaseException as error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise


def _context_of(parent: str) -> Any:
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({_HEADER: parent}, Context())


def _parent_of(context: Any) -> str:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier, context)
    return carrier.get(_HEADER, "")
