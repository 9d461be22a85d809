"""Pages that compare builds, and show sweeps, models, tactics and workers."""

from engine_service.dashboard.rendering import page_router

router = page_router("read")
