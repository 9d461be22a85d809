"""How a task says no."""

from __future__ import annotations

import errno
from typing import Iterable

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DISK_FULL_STATUS = 74


class BuildFailure(Exception):
    """A refusal, which the worker gets as the task's error."""

    def __init__(self, code: str, message: str, hint: str, evidence: Iterable[dict[str, str]] = ()) -> None:
        super().__init__(message)
        self.problem = {"code": code, "message": message, "hint": hint, "evidence": list(evidence)}


def not_honoured(option: str, reason: str) -> BuildFailure:
    return BuildFailure(
        "option-not-honoured",
        f"The builder did not take {option}: {reason}.",
        "No engine was made, since it would not be the one you asked for. Change or leave out that option.",
    )


def missing(reason: str) -> BuildFailure:
    return BuildFailure("no-builder", reason, "Run `engine-service doctor`.")


def read_back(option: str, actual: object, wanted: object) -> None:
    """Fails if a setting reads back differently, since TensorRT's setters do not raise when they refuse."""
    if actual != wanted:
        raise not_honoured(option, f"it was set to {wanted} and reads back as {actual}")
