"""Routes for a build's layers and candidates."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Depends, Response
from fastapi.responses import StreamingResponse

from engine_service.api.downloads import attachment, started
from engine_service.api.routing import PageSize, ServiceDep, router_for
from engine_service.buildlog.report import Candidate, Layer, Run
from engine_service.usecases.delivery.bundles import layer_info
from engine_service.usecases.logs import read
from engine_service.usecases.logs.exports import CANDIDATE_COLUMNS, LAYER_COLUMNS, PageReader, as_csv, as_json
from engine_service.wire.common import Page
from engine_service.wire.layers import CandidateFilter, LayerFilter

router = router_for("read", "layers")

_EXPORT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}, "application/json": {}}}}

Layers = Annotated[LayerFilter, Depends()]
Candidates = Annotated[CandidateFilter, Depends()]


@router.get("/builds/{build_id}/layers")
def list_layers(
    service: ServiceDep, build_id: str, wanted: Layers, limit: PageSize, cursor: str | None = None
) -> Page[Layer]:
    """Lists the final engine's layers in order, each with its tactic."""
    return read.list_layers(service, build_id, wanted, cursor, limit)


@router.get("/builds/{build_id}/candidates")
def list_candidates(
    service: ServiceDep, build_id: str, wanted: Candidates, limit: PageSize, cursor: str | None = None
) -> Page[Candidate]:
    """Lists every tactic that was timed or skipped, in the log's order."""
    return read.list_candidates(service, build_id, wanted, cursor, limit)


@router.get("/builds/{build_id}/report")
def get_report(service: ServiceDep, build_id: str) -> Run:
    """Gives what the log says, except for layers and candidates, which have routes of their own."""
    return read.get_run(service, build_id)


@router.get("/builds/{build_id}/layer-info")
def get_layer_info(service: ServiceDep, build_id: str) -> Response:
    """Gives the engine inspector's JSON where it ran, and otherwise the log's layers in that format."""
    return Response(layer_info(service, build_id), media_type="application/json")


def _export(read_page: PageReader, columns: tuple[str, ...], filename: str) -> Response:
    is_csv = filename.endswith(".csv")
    content = started(as_csv(read_page, columns) if is_csv else as_json(read_page))
    return StreamingResponse(
        content, media_type="text/csv" if is_csv else "application/json", headers=attachment(filename)
    )


@router.get("/builds/{build_id}/layers.{form}", response_class=Response, responses=_EXPORT)
def export_layers(service: ServiceDep, build_id: str, form: Literal["csv", "json"], wanted: Layers) -> Response:
    """Gives all the layers in one document."""
    return _export(partial(read.list_layers, service, build_id, wanted), LAYER_COLUMNS, f"layers.{form}")


@router.get("/builds/{build_id}/candidates.{form}", response_class=Response, responses=_EXPORT)
def export_candidates(service: ServiceDep, build_id: str, form: Literal["csv", "json"], wanted: Candidates) -> Response:
    """Gives all the candidates in one document."""
    read_page = partial(read.list_candidates, service, build_id, wanted)
    return _export(read_page, CANDIDATE_COLUMNS, f"candidates.{form}")
