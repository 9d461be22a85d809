"""The history page and the build page."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles
from fastapi.templating import Jinja2Templates

from engine_service.api.routing import GuardedRoute, ServiceDep, router_for
from engine_service.builds import history, layers, results
from engine_service.errors import ServiceError
from engine_service.options.sizes import format_size
from engine_service.wire.builds import BuildFilter, BuildState
from engine_service.wire.layers import LayerFilter

_FOLDER = Path(__file__).parent
_BUILDS_PER_PAGE = 50
_LAYERS_PER_PAGE = 500

templates = Jinja2Templates(_FOLDER / "templates")
templates.env.filters["size"] = format_size
templates.env.trim_blocks = templates.env.lstrip_blocks = True


class _PageRoute(GuardedRoute):
    """Shows a refusal as a page."""

    def get_route_handler(self) -> Any:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except ServiceError as error:
                return templates.TemplateResponse(request, "error.html", {"error": error.problem}, error.status)

        return handle


router = router_for("read", "pages", _PageRoute)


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
    return templates.TemplateResponse(
        request, "history.html", {"page": page, "wanted": wanted, "states": get_args(BuildState)}
    )


@router.get("/builds/{build_id}")
def build_page(request: Request, service: ServiceDep, build_id: str, cursor: str | None = None) -> Response:
    build = history.get_build(service, build_id)
    context = {
        "build": build,
        "manifest": results.get_manifest(service, build_id) if build.engine else None,
        "layers": layers.list_layers(service, build_id, LayerFilter(), cursor, _LAYERS_PER_PAGE),
    }
    return templates.TemplateResponse(request, "build.html", context)


def add_dashboard(app: FastAPI) -> None:
    app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_FOLDER / "static"))
