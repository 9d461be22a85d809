"""The history page and the build page."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from fastapi import FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles

from engine_service.api.routing import ServiceDep
from engine_service.builds import history, layers, results
from engine_service.dashboard import insight, log_view, new_build, sign_in
from engine_service.dashboard.rendering import page_router, render
from engine_service.wire.builds import BuildFilter, BuildState
from engine_service.wire.layers import LayerFilter

_FOLDER = Path(__file__).parent
_BUILDS_PER_PAGE = 50
_LAYERS_PER_PAGE = 500

router = page_router("read")


@router.get("/")
def history_page(
    request: Request,
    service: ServiceDep,
    state: BuildState | Literal[""] = "",
    search: Annotated[str, Query(max_length=500)] = "",
    cursor: str | None = None,
) -> Response:
    wanted = BuildFilter(state=state or None, search=search)
    page = history.list_builds(service, wanted, cursor, _BUILDS_PER_PAGE)
    return render(request, "history.html", page=page, wanted=wanted, states=get_args(BuildState))


@router.get("/builds/{build_id}")
def build_page(request: Request, service: ServiceDep, build_id: str, cursor: str | None = None) -> Response:
    build = history.get_build(service, build_id)
    context = {
        "build": build,
        "manifest": results.get_manifest(service, build_id) if build.engine else None,
        "layers": layers.list_layers(service, build_id, LayerFilter(), cursor, _LAYERS_PER_PAGE),
    }
    return render(request, "build.html", **context)


def add_dashboard(app: FastAPI) -> None:
    for pages in (router, new_build.router, log_view.router, insight.router, sign_in.router):
        app.include_router(pages, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_FOLDER / "static"))
