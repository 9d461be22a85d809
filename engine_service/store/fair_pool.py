"""A connection pool that serves waiting threads in turn."""

import threading
from typing import Any

from sqlalchemy import exc
from sqlalchemy.pool import ConnectionPoolEntry, QueuePool


class FairPool(QueuePool):
    """`QueuePool` lets a newcomer take the connection that it woke a waiter for, so heartbeats can starve."""

    _sqla_logger_namespace = "sqlalchemy.pool.FairPool"  # or its routine messages would join the service's log

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._head_of_queue = threading.RLock()  # `_do_get` may call itself

    def _do_get(self) -> ConnectionPoolEntry:
        if not self._head_of_queue.acquire(timeout=self.timeout()):
            raise exc.TimeoutError(f"No database connection was free within {self.timeout():g} s.")
        try:
            return super()._do_get()
        finally:
            self._head_of_queue.release()
