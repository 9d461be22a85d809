"""A fleet: API replicas on PostgreSQL, a broker, and workers that know only a URL, a token and the broker."""

import signal

from tests.servers import RemoteWorker, Server

ADMIN_TOKEN, WORKER_TOKEN = "a" * 32, "w" * 32
LEASE_S = 3


class Fleet:
    def __init__(self, folder, database_url, broker):
        self.folder, self.database_url, self.broker, self._processes = folder, database_url, broker, []

    def _start(self, process):
        self._processes.append(process)
        return process.start()

    def replica(self, **settings):
        tokens = {"token": ADMIN_TOKEN, "admin_token": ADMIN_TOKEN, "worker_token": WORKER_TOKEN}
        stores = {"database_url": self.database_url, "broker_url": self.broker.url}
        folder = self.folder / f"api-{len(self._processes)}"
        return self._start(Server(folder, **{"workers": "0", "lease_s": LEASE_S} | tokens | stores | settings))

    def worker(self, url, **settings):
        folder = self.folder / f"worker-{len(self._processes)}"
        return self._start(RemoteWorker(folder, url=url, token=WORKER_TOKEN, broker_url=self.broker.url, **settings))

    def close(self):
        for process in self._processes:
            process.stop(signal.SIGKILL)
