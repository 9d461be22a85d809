"""Routes that hand an engine to where it will run."""

from typing import Annotated, Any

from fastapi import Depends, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from engine_service.api.downloads import attachment
from engine_service.api.routing import ServiceDep, router_for
from engine_service.builds import bundles, delivery, results, triton
from engine_service.options.compatibility import Machine
from engine_service.wire.delivery import Match

router = router_for("read", "delivery")

_TAR: dict[int | str, dict[str, Any]] = {200: {"content": {"application/x-tar": {}}}}


@router.get("/engines/match")
def find_engine(
    service: ServiceDep,
    name: Annotated[str, Query(min_length=1)],
    machine: Annotated[Machine, Depends()],
    label: Annotated[tuple[str, ...], Query(max_length=64)] = (),
    target: Annotated[str | None, Query(description="A target's id, which stands for the machine.")] = None,
) -> Match:
    """The newest engine of this name and labels that the machine can load, or exactly what does not match."""
    return delivery.find_engine(service, name, list(label), machine, target)


@router.get("/builds/{build_id}/triton-config", response_class=PlainTextResponse)
def get_triton_config(service: ServiceDep, build_id: str) -> str:
    return triton.triton_config(results.get_manifest(service, build_id))


@router.get("/builds/{build_id}/triton.tar", response_class=Response, responses=_TAR)
def download_triton_repository(service: ServiceDep, build_id: str) -> Response:
    """Unpack it in a Triton model repository."""
    content = bundles.triton_repository(service, build_id)
    return StreamingResponse(content, media_type="application/x-tar", headers=attachment(f"{build_id}-triton.tar"))


@router.get("/builds/{build_id}/bundle.tar", response_class=Response, responses=_TAR)
def download_bundle(service: ServiceDep, build_id: str) -> Response:
    """The engine, manifest, log and layers."""
    content = bundles.bundle(service, build_id)
    return StreamingResponse(content, media_type="application/x-tar", headers=attachment(f"{build_id}.tar"))
