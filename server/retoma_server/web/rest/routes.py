"""Lists the routes, from which both the handlers and the OpenAPI document are made."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from retoma._shared.methods import METHODS

PREFIX = "/api/v1"

# These come from headers, or make sense only in gRPC.
_NOT_GIVEN = (
    "request_id",
    "follow_reuse",
    "trace",
    "tracestate",
    "by_run",
    "baggage",
    "since",
    "origin",
    "refuse_repeat",
    "require_same",
    "outstanding",
)
# A repeated parameter reads better in the singular.
_PARAMETERS = {"statuses": "status", "labels": "label"}


@dataclass(frozen=True)
class Route:
    """Maps a verb and a path to an API method, and says where each field of the request goes."""

    verb: str
    # Each `{name}` is a field of the request.
    path: str
    method: str
    summary: str
    # Whether the body has the request's other fields, or is its payload.
    body: Literal["fields", "payload", None] = None

    @property
    def fields(self) -> Any:
        return METHODS[self.method].request.DESCRIPTOR.fields_by_name

    @property
    def in_path(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)

    @property
    def in_body(self) -> dict[str, Any]:
        return self._rest() if self.body == "fields" else {}

    @property
    def in_query(self) -> dict[str, Any]:
        rest = {} if self.body == "fields" else self._rest()
        return {_PARAMETERS.get(name, name): field for name, field in rest.items()}

    @property
    def has_own_key(self) -> bool:
        """Return whether `Idempotency-Key` is the field `key`. A start has both."""
        return self.body == "payload" and "key" in self.fields

    @property
    def takes_key(self) -> bool:
        """Return whether it reads `Idempotency-Key`."""
        return self.verb != "GET" and (self.has_own_key or "request_id" in self.fields)

    def _rest(self) -> dict[str, Any]:
        taken = (*self.in_path, *_NOT_GIVEN, "payload")
        return {name: field for name, field in self.fields.items() if name not in taken}


_RUN = "/runs/{id}"
_REPLY = "/runs/{id}/replies/{key}"
_BULK = "/bulks/{id}"
_SCHEDULE = "/schedules/{id}"
_WEBHOOK = "/webhooks/{id}"

ROUTES = (
    Route("POST", "/runs", "Start", "Start a run, and return once it is durable", "fields"),
    Route("POST", "/execute", "Execute", "Start a run and wait; hanging up cancels it", "fields"),
    Route("GET", "/runs", "List", "List runs, newest first"),
    Route("GET", _RUN, "Describe", "Read a run's input, outcome, and what it waits for"),
    Route("GET", f"{_RUN}/result", "Result", "Wait until a run ends"),
    Route("GET", f"{_RUN}/history", "History", "Read a page of a run's history"),
    Route("GET", f"{_RUN}/steps/{{step}}/input", "StepInput", "Read an activity's whole input"),
    Route("GET", f"{_RUN}/queries/{{name}}", "Query", "Read a run's state through a query"),
    Route("GET", f"{_RUN}/streams/{{name}}", "Stream", "Follow a stream as server-sent events"),
    Route("POST", f"{_RUN}/signals/{{name}}", "Signal", "Send a signal", "payload"),
    Route("POST", f"{_RUN}/updates/{{name}}", "Update", "Send an update and wait", "payload"),
    Route("POST", f"{_RUN}/start-update/{{name}}", "StartUpdate", "Send an update", "payload"),
    Route("GET", _REPLY, "ReplyResult", "Wait until an update has its reply"),
    Route("GET", f"{_REPLY}/streams/{{name}}", "ReplyStream", "Follow what its handler emits"),
    Route("POST", f"{_REPLY}/cancel", "CancelReply", "Stop an update, and let the run go on"),
    Route("POST", f"{_RUN}/cancel", "Cancel", "Stop a run and let it clean up", "fields"),
    Route("POST", f"{_RUN}/terminate", "Terminate", "End a run without cleanup", "fields"),
    Route("POST", f"{_RUN}/fork", "Fork", "Start a new run from a step of this one", "fields"),
    Route("POST", f"{_RUN}/retry", "Retry", "Take a failed or blocked run on", "fields"),
    Route("DELETE", _RUN, "Delete", "Delete a run that has ended"),
    Route("POST", "/erase", "Erase", "End and delete all that has some labels", "fields"),
    Route("POST", "/bulks", "StartBulk", "Act on all the runs that match a filter", "fields"),
    Route("GET", "/bulks", "ListBulks", "List the newest bulk operations"),
    Route("GET", _BULK, "DescribeBulk", "Read a bulk operation's progress"),
    Route("POST", f"{_BULK}/confirm", "ConfirmBulk", "Let a draft begin"),
    Route("POST", f"{_BULK}/stop", "StopBulk", "Leave alone the runs that it has not reached"),
    Route("POST", "/hooks/{token}", "Resume", "Answer a hook; the first answer wins", "payload"),
    Route("POST", "/events/{name}", "Publish", "Publish an event", "payload"),
    Route("GET", "/events/{name}", "ListEvents", "List events, with what each has started"),
    Route("GET", "/triggers", "ListTriggers", "List the triggers that are in force"),
    Route("DELETE", "/triggers", "RemoveTriggers", "Remove the triggers of a retired workflow"),
    Route("GET", "/webhooks", "ListWebhooks", "List webhooks, without their secrets"),
    Route("POST", _WEBHOOK, "CreateWebhook", "Let a sender publish events", "fields"),
    Route("POST", f"{_WEBHOOK}/rotate", "RotateWebhook", "Give a webhook a new secret", "fields"),
    Route("DELETE", _WEBHOOK, "DeleteWebhook", "Delete a webhook; its events stay"),
    Route("GET", "/schedules", "ListSchedules", "List schedules"),
    Route("PUT", _SCHEDULE, "Schedule", "Create or update a schedule", "fields"),
    Route("GET", _SCHEDULE, "DescribeSchedule", "Read a schedule, its next time and its counts"),
    Route("POST", f"{_SCHEDULE}/pause", "PauseSchedule", "Stop a schedule from firing"),
    Route("POST", f"{_SCHEDULE}/resume", "ResumeSchedule", "Let a schedule fire again"),
    Route("POST", f"{_SCHEDULE}/trigger", "TriggerSchedule", "Start a schedule's workflow now"),
    Route("DELETE", _SCHEDULE, "DeleteSchedule", "Delete a schedule; its runs go on"),
    Route("GET", "/approvals", "Approvals", "List what waits for a person, oldest first"),
    Route("GET", "/decisions", "Decisions", "List what became of approvals, newest first"),
    Route("GET", "/usage", "Usage", "Total tokens and cost, in one run's tree or in all"),
    Route("GET", "/queues", "Queues", "List the workers, and the work that waits for one"),
    Route("GET", "/overview", "Overview", "Count runs over time, and list what is going wrong"),
    Route("GET", "/holdups", "Holdups", "List what keeps open runs from going on"),
    Route("GET", "/faults", "ListFaults", "List a workflow's failed or blocked runs, with causes"),
    Route("POST", "/faults/retry", "DraftRetry", "Draft a bulk retry of one cause", "fields"),
    Route("GET", "/schedule-outcomes", "ScheduleOutcomes", "List schedules with their last runs"),
)
