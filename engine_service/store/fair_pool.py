"""A connection pool that serves waiting threads in turn."""

import logging
import threading
from typing import Any

from sqlalchemy import exc
from sqlalchemy.pool import PoolProxiedConnection, QueuePool

logging.getLogger(f"{__name__}.FairPool").setLevel(logging.WARNING)  # SQLAlchemy logs routine matters under that name


class FairPool(QueuePool):
    """Makes threads queue for connections. `QueuePool` lets a newcomer overtake a waiter, so heartbeats can starve."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._head_of_queue = threading.Lock()

    def connect(self) -> PoolProxiedConnection:
        if not self._head_of_queue.acquire(timeout=self.timeout()):
            raise exc.TimeoutError(f"No database connection was free within {self.timeout():g} s.")
        try:
            return super().connect()
        finally:
            self._head_of_queue.release()
