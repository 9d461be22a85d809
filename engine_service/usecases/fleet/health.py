"""Readiness, and the state of the fleet as metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from engine_service.errors import ServiceError
from engine_service.store.database import now
from engine_service.store.tables import JobRow
from engine_service.usecases.core.metrics import EVENTS
from engine_service.usecases.core.service import Service
from engine_service.usecases.fleet.read import list_targets


def readiness(service: Service) -> dict[str, str]:
    if service.changes.closing:
        raise ServiceError("store-unavailable", "This replica is stopping.", "Use another.", status=503)
    service.database.first_row(select(JobRow.id).limit(1))
    service.blobs.marker.require()
    return {"status": "ready", "broker": "unreachable" if service.dispatcher.is_failing else "ok"}


class _FleetState(Collector):
    """Gauges that are read from the database, so that every replica gives the same."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._service.database.read() as session:
            oldest = select(JobRow.target_id, func.min(JobRow.created_at)).filter_by(state="queued")
            at = now(session)
            waits_s = {target: at - since for target, since in session.execute(oldest.group_by(JobRow.target_id))}
        targets = list_targets(self._service)
        for name, help_text, values in (
            ("queue_depth", "Queued work.", [target.queued for target in targets]),
            ("running", "Running work.", [target.running for target in targets]),
            ("workers", "Workers that are online.", [target.online_workers for target in targets]),
            ("oldest_wait_seconds", "Age of the oldest queued work.", [waits_s.get(each.id, 0) for each in targets]),
        ):
            gauge = GaugeMetricFamily(f"engine_service_{name}", help_text, labels=["target"])
            for target, value in zip(targets, values, strict=True):
                gauge.add_metric([target.id], value)
            yield gauge


def render_metrics(service: Service) -> bytes:
    state = CollectorRegistry()
    state.register(_FleetState(service))
    return generate_latest(state) + generate_latest(EVENTS)
