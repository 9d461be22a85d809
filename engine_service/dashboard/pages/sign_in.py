"""Signing in keeps a token in a cookie that scripts cannot read and other sites cannot send."""

import re
from urllib.parse import parse_qs

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from engine_service.api.access import PUBLIC, TOKEN_COOKIE
from engine_service.api.routing import ServiceDep
from engine_service.dashboard.rendering import page_router, render
from engine_service.usecases.fleet.tokens import find_token

router = page_router(PUBLIC)

_COOKIE_LIFE_S = 30 * 86400
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/sign-in")
def sign_in_page(request: Request) -> Response:
    return render(request, "sign_in.html")


@router.post("/sign-in")
async def sign_in(request: Request, service: ServiceDep, next: str = "/") -> Response:
    token = parse_qs((await request.body()).decode(errors="replace")).get("token", [""])[0].strip()
    found = await run_in_threadpool(find_token, service, token)
    if found is None or found.role == "worker":
        problem = "That is a worker's token." if found else "That token is unknown or revoked."
        return render(request, "sign_in.html", 401, problem=problem)
    response = RedirectResponse(f".{next}" if _OWN_PATH.fullmatch(next) else "./", 303)
    is_https = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(TOKEN_COOKIE, token, _COOKIE_LIFE_S, httponly=True, samesite="lax", secure=is_https)
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("./sign-in", 303)
    response.delete_cookie(TOKEN_COOKIE)
    return response
