"""Structured logs."""

import json
import logging
from datetime import UTC, datetime

_log = logging.getLogger("nearvote")


def log(level: int, event: str, message: str, *, exc_info: BaseException | None = None, **fields: object) -> None:
    """Log a sentence for people, with an event's stable name and its fields for programs."""
    _log.log(level, "%s", message, exc_info=exc_info, extra={"fields": {"event": event, **fields}})


def log_as_json() -> None:
    """Write this process's log to standard error, as one JSON object a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.root.handlers, _log.handlers = [handler], []
    _log.setLevel(logging.INFO)
    logging.captureWarnings(True)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
