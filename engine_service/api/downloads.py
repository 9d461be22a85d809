"""Responses that stream stored bytes."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from engine_service.usecases.core.service import Service
from engine_service.wire.common import StoredFile

BINARY: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}
_ONE_RANGE = re.compile(r"bytes=(?=.*\d)(\d{0,18})-(\d{0,18})", re.ASCII)


def attachment(filename: str) -> dict[str, str]:
    """Returns the header of a download. The name must come from `file_stem`, which leaves nothing to escape."""
    return {"Content-Disposition": f'attachment; filename="{filename}"'}


def started(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Reads the first chunk now, while a failure can still become an error response."""
    return chain([next(chunks, b"")], chunks)


def blob_response(request: Request, service: Service, file: StoredFile, filename: str) -> Response:
    etag = f'"{file.sha256}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", **attachment(filename)}
    if {etag, "*"} & {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}:
        return Response(status_code=304, headers=headers)
    wanted = _requested_range(request, file.size_bytes) if request.headers.get("if-range", etag) == etag else None
    start, stop = wanted or (0, file.size_bytes)
    headers["Content-Length"] = str(stop - start)
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size_bytes}"
    chunks = iter(()) if request.method == "HEAD" else started(service.blobs.read(file.sha256, start, stop))
    return StreamingResponse(chunks, 206 if wanted else 200, headers, "application/octet-stream")


def _requested_range(request: Request, size_bytes: int) -> tuple[int, int] | None:
    """Returns the one range asked for. A malformed header, or several ranges, is ignored, as RFC 9110 allows."""
    match = _ONE_RANGE.fullmatch(request.headers.get("range", ""))
    if not match:
        return None
    first, last = match.groups()
    start = int(first) if first else max(size_bytes - int(last), 0)
    stop = min(int(last) + 1, size_bytes) if first and last else size_bytes
    if start >= stop:
        message = f"The range lies outside the file's {size_bytes} bytes"
        raise HTTPException(416, message, {"Content-Range": f"bytes */{size_bytes}"})
    return start, stop
