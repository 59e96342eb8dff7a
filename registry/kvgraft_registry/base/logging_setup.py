"""A replica's log, as text or JSON. Each line that a call causes carries its request id."""

import json
import logging
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")

_request: ContextVar[str | None] = ContextVar("request", default=None)


@contextmanager
def request(given: object) -> Iterator[str]:
    """Tag a block's log lines with a request id: the given one, unless it could pass for more than an id."""
    chosen = given if isinstance(given, str) and _ID.fullmatch(given) else random.randbytes(8).hex()
    token = _request.set(chosen)
    try:
        yield chosen
    finally:
        _request.reset(token)


class _Text(logging.Formatter):
    """Writes a record as a line for people."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        within = f" [{_request.get()}]" if _request.get() else ""
        return f"{self.formatTime(record)} {record.levelname}{within} {record.message}"


class _Json(logging.Formatter):
    """Writes a record as one JSON object, with its extra `fields`."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": _request.get(),
            **getattr(record, "fields", {}),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def to_standard_error(*, as_json: bool, verbose: bool) -> None:
    # Only our own logger: at debug level, boto3's would print signatures.
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    log = logging.getLogger("kvgraft_registry")
    log.addHandler(handler)
    warnings.showwarning = lambda message, *details, **more: log.warning("%s", message)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
