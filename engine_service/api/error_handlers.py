"""Gives every failure the one error shape."""

import json
import logging
from dataclasses import asdict

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine_service.errors import ServiceError
from engine_service.options.build_options import BuildOptions
from engine_service.usecases.core.outages import STORAGE_ERRORS, explain_storage_error
from engine_service.validation import invalid_input
from engine_service.wire.requests import BuildRequest

logger = logging.getLogger(__name__)


class _AsciiJSONResponse(JSONResponse):
    """JSON in ASCII alone, since an error may quote input that is not valid Unicode."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def as_service_error(error: BaseException) -> ServiceError:
    if isinstance(error, HTTPException) and isinstance(error.__cause__, ServiceError):
        error = error.__cause__  # FastAPI wraps whatever is raised while it reads a body
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, RequestValidationError):
        in_options = all("options" in item["loc"] for item in error.errors())
        names = BuildOptions.model_fields if in_options else BuildRequest.model_fields
        return invalid_input("invalid-options" if in_options else "invalid-request", error.errors(), names)
    if isinstance(error, ClientDisconnect):
        return ServiceError("upload-incomplete", "The upload broke off.", "Send it again.", status=400)
    if isinstance(error, HTTPException):
        code = "not-found" if error.status_code == 404 else "invalid-request"
        return ServiceError(
            code, f"{error.detail}.", "/api/v1/openapi.json lists the routes.", status=error.status_code
        )
    if outage := explain_storage_error(error):
        logger.error("%s %s", outage, error)
        return outage
    return ServiceError("internal-error", "The server met a fault of its own.", "Its log has the details.", status=500)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    refusal = as_service_error(error)
    if refusal.status == 507 and (copies := request.app.state.service.local_models):
        await run_in_threadpool(copies.discard, copies.model_ids())  # they only save time, so they give way
    headers = dict(getattr(error, "headers", None) or {})
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return _AsciiJSONResponse({"error": asdict(refusal.problem)}, refusal.status, headers)


def install_error_handlers(app: FastAPI) -> None:
    for kind in (ServiceError, RequestValidationError, HTTPException, ClientDisconnect, *STORAGE_ERRORS, Exception):
        app.add_exception_handler(kind, _respond)
