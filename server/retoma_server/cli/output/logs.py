"""Sets up logging for the commands that keep running, the app's own `logging` included."""

import logging
import sys
from dataclasses import dataclass
from typing import Literal

import structlog
from cyclopts import Group, Parameter
from structlog.typing import EventDict, Processor, WrappedLogger

from retoma_server.cli.output.terminal import one_line, safe

# These log each request at the level `info`, with its URL.
_CHATTY = ("httpx", "httpcore")


@Parameter(name="*", group=Group("Logging", sort_key=20))
@dataclass(frozen=True, kw_only=True)
class Logs:
    """Says what is logged, and how. A command takes it as `logs: Logs = USUAL_LOGS`.

    Parameters
    ----------
    log_level
        The least important messages to write to standard error.
    log_format
        Text for people, or one JSON object a line.
    """

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    def configure(self) -> None:
        level = logging.getLevelNamesMapping()[self.log_level.upper()]
        # Tracebacks become plain text here: a richer renderer would show locals, and so payloads.
        steps: list[Processor] = [
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
        ]
        if self.log_format == "json":
            steps.append(structlog.processors.JSONRenderer())
        else:
            renderer = structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
            )
            steps += [_disarm, renderer]
        structlog.configure(
            processors=steps,
            wrapper_class=structlog.make_filtering_bound_logger(level),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
            cache_logger_on_first_use=True,
        )
        strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
        handler = logging.StreamHandler()
        handler.setFormatter(
            structlog.stdlib.ProcessorFormatter(
                processors=[structlog.stdlib.add_logger_name, strip, *steps]
            )
        )
        logging.basicConfig(handlers=[handler], level=level, force=True)
        logging.captureWarnings(True)
        if level == logging.INFO:
            for name in _CHATTY:
                logging.getLogger(name).setLevel(logging.WARNING)


USUAL_LOGS = Logs()


def _disarm(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    return {
        one_line(key): (safe if key == "exception" else one_line)(value)
        if isinstance(value, str)
        else value
        for key, value in event.items()
    }
