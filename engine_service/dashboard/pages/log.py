"""The log viewer."""

from typing import Annotated

from fastapi import Query, Request, Response

from engine_service.api.routing import ServiceDep, router_for
from engine_service.dashboard.rendering import page_router, render
from engine_service.usecases.builds.read import get_build
from engine_service.usecases.logs.read import find_log, get_run
from engine_service.usecases.logs.windows import Window, WindowQuery, read_window

router = page_router("read")
_for_scripts = router_for("read", "pages", prefix="")


@router.get("/builds/{build_id}/log")
def log_page(request: Request, service: ServiceDep, build_id: str, query: Annotated[WindowQuery, Query()]) -> Response:
    find_log(service, build_id, query.attempt)  # refuses an attempt that there never was
    build = get_build(service, build_id)
    # An imported log can hold many runs, and each build opens at its own.
    first_line = get_run(service, build_id).first_line if build.imported else None
    return render(request, "log.html", build=build, query=query, first_line=first_line or 1)


@_for_scripts.get("/builds/{build_id}/log/rows")
def log_rows(service: ServiceDep, build_id: str, query: Annotated[WindowQuery, Query()]) -> Window:
    return read_window(service, build_id, query)
