"""Retoma runs AI agents durably. Write a plain async function, and it survives any crash."""

from retoma._authoring.activities import Activity, activity, step
from retoma._authoring.attempts import activity_info, heartbeat
from retoma._authoring.budgets import Budget, spent
from retoma._authoring.emit import emit, emit_sync
from retoma._authoring.events import wait_for_event
from retoma._authoring.hooks import Hook
from retoma._authoring.limits import Concurrency, Rate
from retoma._authoring.metering import record_usage
from retoma._authoring.prices import set_price
from retoma._authoring.primitives import (
    condition,
    continue_as_new,
    deadline,
    log,
    now,
    patched,
    random,
    remaining,
    run_info,
    set_labels,
    sleep,
    uuid4,
)
from retoma._authoring.queries import Query
from retoma._authoring.resources import resource
from retoma._authoring.retry import Retry
from retoma._authoring.signals import Signal
from retoma._authoring.triggers import Trigger
from retoma._authoring.updates import Update, finish_handlers
from retoma._authoring.usage import Usage
from retoma._authoring.workflows import Child, Workflow, other_run, workflow
from retoma._client.approvals import Approval, Decision
from retoma._client.bulk import Bulk, BulkDescription
from retoma._client.client import Client
from retoma._client.replies import Reply
from retoma._client.run import Run
from retoma._client.schedules import Schedule, ScheduleDescription
from retoma._client.streams import Chunk
from retoma._client.sync import SyncBulk, SyncClient, SyncReply, SyncRun, SyncSchedule
from retoma._client.views import RunDescription, RunSummary
from retoma._shared.enums import RunStatus
from retoma._shared.errors import (
    ActivityError,
    AlreadySent,
    BudgetExceeded,
    ChildError,
    DeadlineExceeded,
    FatalError,
    HookClosed,
    HookTaken,
    InvalidArgument,
    InvalidPayload,
    LimitExceeded,
    PayloadTooLarge,
    PermissionDenied,
    QueryFailed,
    ReplyNotFound,
    RetomaError,
    RunCancelled,
    RunClosed,
    RunExists,
    RunFailed,
    RunNotFound,
    ScheduleNotFound,
    Unauthenticated,
    Unavailable,
    UpdateFailed,
)
from retoma._shared.retryable import RetryableError
from retoma._worker.worker import Worker

__all__ = [
    "Activity",
    "ActivityError",
    "AlreadySent",
    "Approval",
    "Budget",
    "BudgetExceeded",
    "Bulk",
    "BulkDescription",
    "Child",
    "ChildError",
    "Chunk",
    "Client",
    "Concurrency",
    "DeadlineExceeded",
    "Decision",
    "FatalError",
    "Hook",
    "HookClosed",
    "HookTaken",
    "InvalidArgument",
    "InvalidPayload",
    "LimitExceeded",
    "PayloadTooLarge",
    "PermissionDenied",
    "Query",
    "QueryFailed",
    "Rate",
    "Reply",
    "ReplyNotFound",
    "RetomaError",
    "Retry",
    "RetryableError",
    "Run",
    "RunCancelled",
    "RunClosed",
    "RunDescription",
    "RunExists",
    "RunFailed",
    "RunNotFound",
    "RunStatus",
    "RunSummary",
    "Schedule",
    "ScheduleDescription",
    "ScheduleNotFound",
    "Signal",
    "SyncBulk",
    "SyncClient",
    "SyncReply",
    "SyncRun",
    "SyncSchedule",
    "Trigger",
    "Unauthenticated",
    "Unavailable",
    "Update",
    "UpdateFailed",
    "Usage",
    "Worker",
    "Workflow",
    "activity",
    "activity_info",
    "condition",
    "continue_as_new",
    "deadline",
    "emit",
    "emit_sync",
    "finish_handlers",
    "heartbeat",
    "log",
    "now",
    "other_run",
    "patched",
    "random",
    "record_usage",
    "remaining",
    "resource",
    "run_info",
    "set_labels",
    "set_price",
    "sleep",
    "spent",
    "step",
    "uuid4",
    "wait_for_event",
    "workflow",
]
