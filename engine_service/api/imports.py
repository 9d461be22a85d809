"""Routes that take in logs."""

from typing import Annotated

from fastapi import Query

from engine_service.api.routing import RAW_BODY, ServiceDep, Upload, router_for
from engine_service.builds import imports
from engine_service.wire.builds import BuildList
from engine_service.wire.common import Name
from engine_service.wire.requests import read_labels

router = router_for("build", "logs")


@router.post("/imports", status_code=201, openapi_extra=RAW_BODY)
def import_log(
    service: ServiceDep,
    upload: Upload,
    name: Name = "imported log",
    label: Annotated[tuple[str, ...], Query(description="KEY=VALUE")] = (),
) -> BuildList:
    """The body is a TensorRT log, gzipped or not, or inspector or profile JSON. Each run in it becomes a build."""
    return imports.import_log(service, upload, name, read_labels(label))


@router.post("/builds/{build_id}/reparse")
def reparse(service: ServiceDep, build_id: str) -> BuildList:
    """Reads the stored log again with this release's parser."""
    return imports.reparse(service, build_id)
