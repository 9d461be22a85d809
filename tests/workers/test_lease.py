"""How often a worker calls the server."""

import threading
import time
from itertools import pairwise
from types import SimpleNamespace

from engine_service.wire.work import HeartbeatReply
from workers.lease import Lease


class SlowServer:
    """Stands in for one under the load of hundreds of workers."""

    assignment = SimpleNamespace(timeout_s=60, lease_s=8, max_log_bytes=1000)

    def __init__(self, log_path):
        self.log_path, self.appended, self.beats_at, self.has_two_beats = log_path, [], [], threading.Event()

    def append_log(self, offset, text):
        self.appended.append((offset, text))
        with self.log_path.open("ab") as log:
            log.write(b"more")

    def heartbeat(self, phase):
        self.beats_at.append(time.monotonic())
        if len(self.beats_at) == 2:
            self.has_two_beats.set()
        time.sleep(0.2)
        return HeartbeatReply(cancel=False, timeout_s=60)


def test_shipping_does_not_chase_a_growing_log(tmp_path):
    server = SlowServer(tmp_path / "log")
    lease = Lease(server, tmp_path, threading.Event())
    lease.log_path.write_bytes(b"first")
    lease.ship_log()
    assert server.appended == [(0, b"first")]
    lease.ship_log()
    assert server.appended[1:] == [(5, b"more")]


def test_slow_answers_space_the_heartbeats_out(tmp_path):
    server = SlowServer(tmp_path / "log")
    with Lease(server, tmp_path, threading.Event()):
        server.has_two_beats.wait()
    earlier, later = next(pairwise(server.beats_at))
    assert later - earlier >= 2
