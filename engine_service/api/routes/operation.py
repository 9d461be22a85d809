"""Routes for probes and monitoring."""

from dataclasses import asdict

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from engine_service.api.routing import ServiceDep, router_for
from engine_service.usecases.fleet.health import readiness, render_metrics

probes = APIRouter(tags=["operation"])
monitoring, limits = router_for("read", "operation", prefix=""), router_for("read", "operation")


@probes.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@probes.get("/readyz")
def is_ready(service: ServiceDep) -> dict[str, str]:
    """Answers 503 unless the database and the blob store do. Without the broker, builds only start later."""
    return readiness(service)


@monitoring.get("/metrics", response_class=PlainTextResponse)
def metrics(service: ServiceDep) -> Response:
    return Response(render_metrics(service), media_type=CONTENT_TYPE_LATEST)


@limits.get("/limits")
def get_limits(service: ServiceDep) -> dict[str, float]:
    """Gives the server's limits, so that a client can refuse an upload before it starts."""
    return {name: value for name, value in asdict(service.settings).items() if name.startswith("max_")}
