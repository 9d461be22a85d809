"""PostgreSQL, Redis, an S3 server and a load balancer, started on loopback by the tests."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psycopg
import pytest
import redis

from tests.servers import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _require(found, what):
    if not found:
        (pytest.fail if os.environ.get("TEST_REQUIRE_SERVERS") else pytest.skip)(f"{what} is not installed")
    return found


class Postgres:
    def __init__(self):
        initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
        self.bin = Path(_require(initdb, "PostgreSQL")).resolve().parent
        self.port, self._serials = free_port(), itertools.count()
        self._folder = Path(tempfile.mkdtemp())
        self._user = None
        if os.geteuid() == 0:  # it refuses to run as root
            self._user = pwd.getpwnam("nobody").pw_uid
            os.chown(self._folder, self._user, -1)
        self._run("initdb", "-A", "trust", "-U", "test", "-N", "-E", "UTF8", "--locale=C")
        self.start()

    def _run(self, program, *arguments):
        command = [self.bin / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run("pg_ctl", "-w", "-l", self._folder / "log", "-o", options, "start")

    def crash(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"test_{next(self._serials)}"
        with psycopg.connect(f"postgresql://test@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"


class _Listener:
    def start(self):
        self._process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: is_listening(self.port))

    def close(self):
        self._process.kill()
        self._process.wait()


class Broker(_Listener):
    def __init__(self):
        program = _require(shutil.which("valkey-server") or shutil.which("redis-server"), "Redis or Valkey")
        self.port = free_port()
        self.url = f"redis://:broker-password@127.0.0.1:{self.port}/0"
        self.command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.command += ["--requirepass", "broker-password"]
        self.start()

    def waiting_consumers(self):
        with redis.Redis.from_url(self.url) as connection:
            return sum(client["cmd"] == "brpop" for client in connection.client_list())


class S3(_Listener):
    def __init__(self):
        self.port, self._serials = free_port(), itertools.count()
        self.command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        self.start()

    def new_bucket(self):
        name = f"bucket-{next(self._serials)}"
        httpx.put(f"{self.endpoint}/{name}", trust_env=False, timeout=60).raise_for_status()
        return f"s3://{name}/engines"


@dataclass
class Hold:
    marker: bytes
    after_bytes: int
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class LoadBalancer:
    """Passes each connection to the first of `ports` that listens, and can pause one request on its way."""

    def __init__(self, ports):
        self.ports, self._hold = ports, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, marker, after_bytes=0):
        """Pauses the next request whose head holds `marker`, once `after_bytes` of it have passed."""
        self._hold = Hold(marker, after_bytes)
        return self._hold

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=(self._listener.accept()[0],), daemon=True).start()

    def _connect(self, client):
        with client:
            for port in self.ports:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as replica:
                    for end in (client, replica):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    answers = threading.Thread(target=self._copy, args=(replica, client), daemon=True)
                    answers.start()
                    self._copy(client, replica)
                    answers.join()
                    return

    def _copy(self, source, destination):
        hold, passed_bytes = None, 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if (waiting := self._hold) and waiting.marker in data:
                    hold, self._hold, passed_bytes = waiting, None, 0
                if hold and passed_bytes >= hold.after_bytes:
                    hold.reached.set()
                    hold.released.wait()
                destination.sendall(data)
                passed_bytes += len(data)
        for end in (source, destination):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
