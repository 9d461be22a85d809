"""Sits out a server's restart or outage."""

import time

from engine_service.errors import ServiceError

OUTAGE_PATIENCE_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class Patience:
    """Spaces out the tries of one call, and gives up when they have failed for too long with no progress."""

    def __init__(self, patience_s: float = OUTAGE_PATIENCE_S) -> None:
        self._patience_s = patience_s
        self.renew()

    def renew(self) -> None:
        self._give_up_at, self._pause_s = float("inf"), _FIRST_PAUSE_S

    def endure(self, error: ServiceError) -> None:
        """Pauses before the next try. Raises the error if it is no outage, or the outage has lasted too long."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._patience_s)
        if error.status != 503 or time.monotonic() >= self._give_up_at:
            raise error
        time.sleep(self._pause_s)
        self._pause_s = min(self._pause_s * 2, _LONGEST_PAUSE_S)
