"""The log of a server or worker itself, as text or as one JSON object a line."""

import json
import logging
from datetime import datetime, timezone

from engine_service.errors import ServiceError

_CONTEXT_FIELDS = ("build", "state", "attempt", "worker")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        } | {name: getattr(record, name) for name in _CONTEXT_FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(log_format: str) -> None:
    formatters = {"text": logging.Formatter("%(asctime)s %(levelname)s %(message)s"), "json": _JsonFormatter()}
    if log_format not in formatters:
        raise ServiceError("invalid-setting", f"There is no log format {log_format!r}.", "Choose text or json.")
    handler = logging.StreamHandler()
    handler.setFormatter(formatters[log_format])
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("engine_service", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)
