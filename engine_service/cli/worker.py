"""The `worker` command."""

import logging
import secrets
import signal
import socket
import threading
from typing import Any

import click

from engine_service.cli.connection import token_option
from engine_service.cli.scratch import scratch_folder
from engine_service.cli.service_log import start_logging
from engine_service.cli.setting_flags import read_settings, setting_flags
from engine_service.client.transport import Transport
from engine_service.errors import Evidence, ServiceError
from engine_service.settings import Settings
from engine_service.wakeups import EMBEDDED_BROKER_URL, require_usable_broker
from workers.discovery import discover
from workers.model_cache import ModelCache
from workers.settings import WorkerSettings
from workers.worker import Worker

logger = logging.getLogger(__name__)


@click.command()
@click.option("--url", envvar="ENGINE_SERVICE_URL", required=True, help="The server.")
@token_option
@click.option("--name", default=socket.gethostname(), help="Default: the host's name.")
@click.option("--workers", "count", default=1, type=click.IntRange(1, 256), help="At least; each GPU has one anyway.")
@setting_flags(Settings, only=["data_dir", "broker_url", "log_format"])
@setting_flags(WorkerSettings)
def worker(url: str, token: str | None, name: str, count: int, **values: Any) -> None:
    """Join a fleet. SIGTERM lets running builds finish first; Ctrl-C, or a second signal, hands them back."""
    settings, worker_settings = read_settings(Settings, values), read_settings(WorkerSettings, values)
    start_logging(settings.log_format)
    require_usable_broker(settings.broker_url)
    broker_url = None if settings.broker_url == EMBEDDED_BROKER_URL else settings.broker_url
    with scratch_folder(settings.data_dir / "work") as work_dir:
        host = discover(worker_settings, work_dir)
        models = ModelCache(work_dir / "models", worker_settings.model_cache_bytes)
        workers = [
            Worker(secrets.token_hex(8), f"{name[:190]}/{slot}", offered, worker_settings, work_dir, models)
            for slot, offered in enumerate(host.slots(count))
        ]
        if not workers:
            evidence = [Evidence(line) for line in host.missing]
            raise ServiceError(
                "no-builder", "This host has no usable builder.", "Run `engine-service doctor`.", evidence
            )
        _run(workers, Transport(url, token), broker_url)


def _run(workers: list[Worker], transport: Transport, broker_url: str | None) -> None:
    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        for each in workers:
            (each.drain if number == signal.SIGTERM and not stopping.is_set() else each.release)()
        stopping.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    started = [each for each in workers if _join_fleet(each, transport, broker_url, stopping)]
    stopping.wait()
    for each in started:
        each.join()


def _join_fleet(joining: Worker, transport: Transport, broker_url: str | None, stopping: threading.Event) -> bool:
    """Waits for a server that is not up yet; a refusal is final."""
    while not stopping.is_set():
        try:
            joining.start(transport, broker_url)
        except ServiceError as error:
            if error.status != 503:
                raise
            logger.warning("%s", error)
            stopping.wait(2)
        else:
            offers = ", ".join(target.title for target in joining.announcement.targets)
            logger.info("Worker %s is ready for %s", joining.announcement.name, offers)
            return True
    return False
