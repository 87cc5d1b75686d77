"""What each protobuf field is in JSON. Reading, writing and the OpenAPI document agree by this."""

from functools import cache
from typing import Any, Literal

from google.protobuf.descriptor import FieldDescriptor

Sort = Literal[
    "payload",
    "schema",
    "message",
    "enum",
    "time",
    "duration",
    "integer",
    "boolean",
    "bytes",
    "text",
]

_DURATIONS = {"StartRequest.deadline", "ScheduleRequest.deadline", "Options.deadline"}
_TIMES = {"at", "since", "due", "until", "now", "oldest", "deadline"}
_TIMES |= {"created_after", "created_before"}
# Fields that only workers, servers and the SDK have a use for.
_HIDDEN = {
    "Event": {"request_id", "semantics", "parameters", "draws", "wait"},
    "Fork": {"fixed"},
    "HistoryPage": {"inbox", "arguments"},
    "Options": {"since"},
    "Record": {"reads", "draws"},
    "ScheduleRequest": {"origin", "request_id"},
    "Start": {"origin", "defaults"},
    "Wait": {"number"},
}
_WHOLE = ("Wait", "Rejection", "Problem")
_SORTS: dict[int, Sort] = {
    FieldDescriptor.TYPE_ENUM: "enum",
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_STRING: "text",
}


@cache
def sort_of(field: Any) -> Sort:
    if field.message_type is not None:
        return "payload" if field.message_type.name == "Payload" else "message"
    if field.name == "schema":
        return "schema"
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        is_time = field.name in _TIMES or field.name.endswith("_at")
        named = f"{field.containing_type.name}.{field.name}"
        return "time" if is_time and named not in _DURATIONS else "duration"
    return _SORTS.get(field.type, "integer")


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
    """`STATUS_TIMED_OUT` is `timed_out`."""
    values = field.enum_type.values
    return {it.number: it.name.partition("_")[2].lower() for it in values if it.number}


def is_sparse(message: Any) -> bool:
    """History's messages have many fields and use few, so those that are unset are left out."""
    return bool(message.file.name.endswith("history.proto")) and message.name not in _WHOLE
