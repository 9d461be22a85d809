"""The page that starts a build."""

from engine_service.dashboard.rendering import page_router

router = page_router("read")
