"""Routes for a build's engine, manifest and log."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.concurrency import iterate_in_threadpool, run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse

from engine_service.api.downloads import BINARY, attachment, blob_response, started
from engine_service.api.routing import ServiceDep, router_for
from engine_service.builds import results
from engine_service.builds.service import Service
from engine_service.wire.manifest import Manifest
from engine_service.wire.names import OUTPUT_FILENAMES

router = router_for("read", "results")

_TEXT = "text/plain; charset=utf-8"


@router.head("/builds/{build_id}/engine", include_in_schema=False)
@router.get("/builds/{build_id}/engine", response_class=Response, responses=BINARY)
def download_engine(service: ServiceDep, request: Request, build_id: str) -> Response:
    """Honours Range. The ETag is the engine's SHA-256."""
    engine = results.get_engine(service, build_id)
    return blob_response(request, service, engine, engine.filename)


@router.get("/builds/{build_id}/manifest")
def get_manifest(service: ServiceDep, build_id: str) -> Manifest:
    return results.get_manifest(service, build_id)


@router.get("/builds/{build_id}/files/{role}", response_class=Response, responses=BINARY)
def download_output(service: ServiceDep, request: Request, build_id: str, role: str) -> Response:
    """One of the build's `files`."""
    return blob_response(request, service, results.get_output(service, build_id, role), OUTPUT_FILENAMES[role])


@router.get("/builds/{build_id}/log", response_class=PlainTextResponse)
def get_log(
    service: ServiceDep,
    build_id: str,
    offset: Annotated[int, Query(ge=0, lt=2**62, description="Bytes to skip.")] = 0,
    follow: Annotated[bool, Query(description="Keep sending until the build ends, across attempts.")] = False,
    attempt: Annotated[int | None, Query(ge=1, description="Default: the latest.")] = None,
    original: Annotated[bool, Query(description="For an import: the file as it came, not its text.")] = False,
) -> Response:
    place = results.find_log(service, build_id, attempt)
    if original and place.original_sha256:
        content = started(service.blobs.read(place.original_sha256, offset))
        return StreamingResponse(content, media_type="application/octet-stream", headers=attachment("original.log"))
    if follow:
        text = _follow(service, build_id, attempt, place.log_id, offset)
        return StreamingResponse(text, media_type=_TEXT, headers={"X-Accel-Buffering": "no"})  # or nginx holds it back
    return StreamingResponse(started(service.logs.read(place.log_id, offset)) if place.log_id else (), media_type=_TEXT)


async def _follow(
    service: Service, build_id: str, attempt: int | None, log_id: int | None, offset: int
) -> AsyncIterator[bytes]:
    with service.changes.watch(build_id) as watch:
        while True:
            # The state is read first: once it says complete, the read after it has the last line.
            place = await run_in_threadpool(results.find_log, service, build_id, attempt)
            if log_id is not None:
                async for text in iterate_in_threadpool(service.logs.read(log_id, offset)):
                    offset += len(text)
                    yield text
            if place.log_id != log_id:
                log_id, offset = place.log_id, offset if log_id is None else 0
            elif place.is_complete or service.changes.closing:
                return
            else:
                await watch.wait()
