"""Recognises failures of the stores, as opposed to faults in the code."""

import errno

from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from engine_service.errors import ServiceError

OUTAGE_ERRORS = (OSError, OperationalError, InterfaceError, PoolTimeout)
_FULL_DISK_TEXTS = ("disk is full", "No space left on device", "Disk quota exceeded", "File too large")


def explain_outage(error: BaseException) -> ServiceError | None:
    if not isinstance(error, OUTAGE_ERRORS):
        return None
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if is_full or any(text in str(error) for text in _FULL_DISK_TEXTS):
        hint = "Free some space, for instance by deleting old builds, and try again."
        return ServiceError("disk-full", "The server's storage is full.", hint, status=507)
    return ServiceError("store-unavailable", "The server cannot reach its storage.", "Try again shortly.", status=503)
