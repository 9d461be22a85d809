"""Puts the dashboard's pages on the application."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from engine_service.dashboard import build_view, history_view, insight, layer_view, log_view, new_build, sign_in


def add_dashboard(app: FastAPI) -> None:
    for pages in (history_view, build_view, layer_view, log_view, new_build, insight, sign_in):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
