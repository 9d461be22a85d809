"""Wakes requests that wait for a build. Changes made through another replica are found by polling."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

_POLL_INTERVAL_S = 0.5


class Subscription:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.event = asyncio.Event()

    async def wait(self, longest_s: float = _POLL_INTERVAL_S) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.event.wait(), min(longest_s, _POLL_INTERVAL_S))
        self.event.clear()


class Changes:
    def __init__(self) -> None:
        self._subscriptions: set[Subscription] = set()
        self._lock = threading.Lock()
        self.closing = False
        """The server is stopping, so waiting requests should answer now."""

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[Subscription]:
        """Subscribe before reading the state, so that no change falls between the read and the wait."""
        subscription = Subscription()
        with self._lock:
            self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.remove(subscription)

    def notify(self) -> None:
        with self._lock:
            for subscription in self._subscriptions:
                subscription.loop.call_soon_threadsafe(subscription.event.set)

    def close(self) -> None:
        self.closing = True
        self.notify()
