"""Says what each protobuf field is in JSON, for reading, writing and the OpenAPI document."""

from functools import cache
from typing import Any, Literal

from google.protobuf.descriptor import FieldDescriptor

FieldKind = Literal[
    "payload",
    "schema",
    "message",
    "enum",
    "time",
    "duration",
    "number",
    "integer",
    "money",
    "boolean",
    "bytes",
    "text",
]

# Protobuf has one type for times, durations and numbers, so each such field is listed by message.
_TIMES = {
    "Approval": {"since", "until"},
    "ApprovalPage": {"now"},
    "BulkDescription": {"created_at"},
    "BulkRequest": {"created_after", "created_before"},
    "DecisionRecord": {"at"},
    "DecisionsRequest": {"decided_after", "decided_before"},
    "DraftRetryRequest": {"ended_after"},
    "Event": {"at", "started_at", "until"},
    "EventSummary": {"at"},
    "Fault": {"at"},
    "FaultsRequest": {"ended_after"},
    "Fork": {"started_at"},
    "Lane": {"oldest"},
    "ListRequest": {"created_after", "created_before"},
    "LiveWorker": {"joined_at"},
    "Options": {"since", "rejected_before"},
    "OverviewReport": {"now", "since", "kept_since"},
    "PendingStep": {"since", "due", "deadline"},
    "QueueReport": {"now"},
    "Record": {"at"},
    "RefusedEvents": {"at"},
    "ResumeRequest": {"since"},
    "RunDescription": {"now"},
    "RunSummary": {"created_at", "closed_at", "deadline"},
    "ScheduleDescription": {"next_at", "last_run_at", "created_at"},
    "ScheduledRun": {"created_at"},
    "SignalRequest": {"since"},
    "Slot": {"at"},
    "Start": {"at", "deadline"},
    "UsageRequest": {"used_after", "used_before"},
    "Wait": {"until", "since"},
    "Waiting": {"oldest"},
    "Webhook": {"created_at", "rotated_at", "overlap_until"},
    "WebhookTrouble": {"refused_at", "accepted_at"},
}
_DURATIONS = {
    "Event": {"seconds"},
    "Limit": {"per"},
    "Options": {"timeout", "heartbeat_timeout", "deadline"},
    "OverviewReport": {"slot_seconds"},
    "OverviewRequest": {"period"},
    "RetryPolicy": {"first_delay", "max_delay"},
    "RetryRequest": {"deadline"},
    "RotateWebhookRequest": {"overlap"},
    "ScheduleRequest": {"deadline"},
    "Slot": {"median", "p95"},
    "StartRequest": {"deadline", "delay", "abandon_after"},
    "UpdateRequest": {"deadline"},
    "Trigger": {"debounce"},
}
_NUMBERS = {"BulkRequest": {"rate"}, "Limit": {"limit", "cost"}, "RetryPolicy": {"backoff"}}
# Billionths of a dollar, which JSON has as dollars in text, under a name without the `nano_`.
_MONEY = {
    "Budget": {"nano_usd"},
    "BudgetStanding": {"spent_nano_usd", "held_nano_usd"},
    "Usage": {"nano_usd"},
    "UsageRow": {"estimated_nano_usd"},
}
# Text that is a JSON Schema, and is embedded as JSON.
_SCHEMAS = {
    "Approval": {"schema"},
    "Options": {"schema"},
    "Wait": {"schema"},
}
# Fields that only workers, servers and the SDK have a use for.
_HIDDEN = {
    "Event": {
        "delivery",
        "handled",
        "request_id",
        "semantics",
        "parameters",
        "draws",
        "wait",
        "input_chain",
        "input_digest",
        "call_digest",
        "arrived_at",
        "steps_before",
        "causes",
        "unanswered",
        "emitted",
        "if_asked_again",
        "never_read",
        "task",
        "after",
        "spent",
    },
    "Budget": {"block"},
    "Chunk": {"update"},
    "BulkRequest": {"request_id"},
    "Fork": {
        "answered",
        "fixed",
        "resumed",
        "emitted",
        "exact_from",
        "inline",
        "spare_events",
        "spare_signals",
    },
    "HistoryPage": {"inbox", "arguments"},
    "Options": {"since"},
    "Record": {"reads", "draws", "left", "cut_off"},
    "ScheduleRequest": {"origin", "request_id"},
    "Start": {"origin", "defaults", "previous", "spent", "tracestate", "baggage", "keys_by_call"},
    "StartResponse": {"updated"},
    "Trigger": {"schema"},
    "Wait": {"number", "selective"},
}
_WHOLE = ("Wait", "Rejection", "Problem", "Usage")
_KINDS: dict[int, FieldKind] = {
    FieldDescriptor.TYPE_ENUM: "enum",
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_STRING: "text",
}


@cache
def field_kind(field: Any) -> FieldKind:
    if field.message_type is not None:
        return "payload" if field.message_type.name == "Payload" else "message"
    listed: dict[FieldKind, dict[str, set[str]]]
    listed = {"time": _TIMES, "duration": _DURATIONS, "number": _NUMBERS, "schema": _SCHEMAS}
    for kind, fields in listed.items():
        if field.name in fields.get(field.containing_type.name, ()):
            return kind
    if field.name in _MONEY.get(field.containing_type.name, ()):
        return "money"
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        raise LookupError(f"{field.full_name} must be listed as a time, a duration or a number")
    return _KINDS.get(field.type, "integer")


@cache
def json_name(field: Any) -> str:
    name: str = field.name
    return name.replace("nano_", "") if field_kind(field) == "money" else name


@cache
def is_shown(field: Any) -> bool:
    return field.name not in _HIDDEN.get(field.containing_type.name, ())


@cache
def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


@cache
def is_list(field: Any) -> bool:
    # Protobuf 6 replaced `label` with `is_repeated`.
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated) and not is_map(field)
    return field.label == FieldDescriptor.LABEL_REPEATED and not is_map(field)


@cache
def enum_names(field: Any) -> dict[int, str]:
    """Map an enum's numbers to their names in JSON, where `STATUS_TIMED_OUT` is `timed_out`."""
    unspecified, *values = field.enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {it.number: it.name.removeprefix(prefix).lower() for it in values}


def is_sparse(message: Any) -> bool:
    """Return whether unset fields are left out, as for history's messages, which use few."""
    return bool(message.file.name.endswith("history.proto")) and message.name not in _WHOLE
