"""Routes that check the caller and the body's size before FastAPI reads any of the body."""

from collections.abc import Callable, Coroutine, Iterator
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.types import Message

from engine_service.api.access import PUBLIC
from engine_service.builds.service import Service
from engine_service.errors import ServiceError
from engine_service.options.json_text import read_json_object
from engine_service.settings import limit_exceeded
from engine_service.wire.common import ErrorBody

_STALLED_UPLOAD_S = 120
_DEFAULT_PAGE_SIZE = 100

RAW_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
Sha256Query = Annotated[
    str | None, Query(pattern="^[0-9a-f]{64}$", description="Refuse the body unless it has this hash.")
]


class GuardedRoute(APIRoute):
    role: str

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            request.state.caller = await run_in_threadpool(request.app.state.access.authorize, request, self.role)
            if "\x00" in request.scope["path"] or b"%00" in request.scope["query_string"]:
                raise ServiceError("invalid-request", "The URL holds a NUL character.", "Remove it.")
            takes_json = self.body_field is not None
            request = _bounded(request, is_json=takes_json or self.role == PUBLIC)
            if takes_json and not await request.body():
                raise ServiceError("invalid-request", "The body is empty.", "Send a JSON object, as with curl -d.")
            return await handler(request)

        return guarded


def router_for(role: str, tag: str, route_class: type[GuardedRoute] = GuardedRoute) -> APIRouter:
    return APIRouter(
        tags=[tag],
        route_class=type(route_class.__name__, (route_class,), {"role": role}),
        responses={"4XX": {"model": ErrorBody, "description": "Refused"}},
    )


class _JsonRequest(Request):
    async def json(self) -> dict[str, Any]:
        return read_json_object(await self.body(), "The body")


def _bounded(request: Request, *, is_json: bool) -> Request:
    setting = "max_json_bytes" if is_json else "max_upload_bytes"
    limit_bytes = getattr(request.app.state.service.settings, setting)
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise limit_exceeded("The request body", setting, limit_bytes)
    received_bytes = 0

    async def receive() -> Message:
        nonlocal received_bytes
        with anyio.move_on_after(_STALLED_UPLOAD_S):
            message = await request.receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > limit_bytes:
                raise limit_exceeded("The request body", setting, limit_bytes)
            return message
        raise ServiceError("upload-incomplete", "The upload stalled.", "Send it again.", status=408)

    if is_json:  # `curl -d` calls its JSON a form
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
    return _JsonRequest(request.scope, receive)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_service)]


async def _caller_name(request: Request) -> str | None:
    name: str | None = request.state.caller.name
    return name


CallerName = Annotated[str | None, Depends(_caller_name)]


async def _raw_body(request: Request) -> Iterator[bytes]:
    stream = request.stream()

    async def next_piece() -> bytes:
        pieces, size_bytes = [], 0
        while size_bytes < 1 << 20 and (piece := await anext(stream, b"")):
            pieces.append(piece)
            size_bytes += len(piece)
        return b"".join(pieces)

    return iter(lambda: anyio.from_thread.run(next_piece), b"")


RawBody = Annotated[Iterator[bytes], Depends(_raw_body)]
"""The body as it arrives, for a route that runs in a thread."""


async def _page_size(service: ServiceDep, limit: Annotated[int | None, Query(ge=1)] = None) -> int:
    if limit is not None and limit > service.settings.max_page_size:
        raise limit_exceeded("limit", "max_page_size", service.settings.max_page_size, status=422)
    return limit or min(_DEFAULT_PAGE_SIZE, service.settings.max_page_size)


PageSize = Annotated[int, Depends(_page_size)]
