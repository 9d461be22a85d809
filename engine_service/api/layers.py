"""Routes for a build's layers and candidates."""

from typing import Annotated

from fastapi import Depends

from engine_service.api.routing import PageSize, ServiceDep, router_for
from engine_service.buildlog.report import Candidate, Layer, Run
from engine_service.builds import layers
from engine_service.wire.common import Page
from engine_service.wire.layers import CandidateFilter, LayerFilter

router = router_for("read", "layers")

Layers = Annotated[LayerFilter, Depends()]
Candidates = Annotated[CandidateFilter, Depends()]


@router.get("/builds/{build_id}/layers")
def list_layers(
    service: ServiceDep, build_id: str, wanted: Layers, limit: PageSize, cursor: str | None = None
) -> Page[Layer]:
    """The final engine's layers in order, each with its tactic."""
    return layers.list_layers(service, build_id, wanted, cursor, limit)


@router.get("/builds/{build_id}/candidates")
def list_candidates(
    service: ServiceDep, build_id: str, wanted: Candidates, limit: PageSize, cursor: str | None = None
) -> Page[Candidate]:
    """Every tactic that was timed or skipped, in the log's order."""
    return layers.list_candidates(service, build_id, wanted, cursor, limit)


@router.get("/builds/{build_id}/report")
def get_report(service: ServiceDep, build_id: str) -> Run:
    """What the log says. Layers and candidates are left empty here; they have routes of their own."""
    return layers.get_run(service, build_id)
