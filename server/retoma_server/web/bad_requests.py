"""Logs a request that is not HTTP in one line, where aiohttp would log a traceback."""

import logging

from aiohttp.http import HttpProcessingError

# For aiohttp's own messages about requests.
request_log = logging.getLogger("retoma.http")


def _shorten(record: logging.LogRecord) -> bool:
    # The error quotes the request's bytes, which may hold a token or a cookie.
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        remedy = "gRPC has a port of its own"
        record.msg = f"{record.msg}: it is not valid HTTP/1.1 ({type(error).__name__}). {remedy}"
        record.exc_info, record.levelno, record.levelname = None, logging.WARNING, "WARNING"
    return True


request_log.addFilter(_shorten)
