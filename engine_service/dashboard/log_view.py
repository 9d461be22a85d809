"""The log viewer."""

from engine_service.dashboard.rendering import page_router

router = page_router("read")
