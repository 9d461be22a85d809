"""Loads, saves and merges timing caches."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .console import say
from .failure import not_honoured
from .session import Session
from .tasks import MergeCaches

CACHE_FILENAME = "timing-cache"
LOADING_PHASE = "Loading the timing cache"


def _load(logger: Any, config: Any, content: bytes) -> Any:
    """Attaches a cache, or returns None if it is corrupt or foreign. Overriding a mismatch risks wrong results."""
    errors_before = len(logger.errors) + logger.unreadable_caches
    cache = config.create_timing_cache(content)
    if content and len(logger.errors) + logger.unreadable_caches > errors_before:
        return None  # TensorRT has handed out an empty cache in its place
    return cache if cache is not None and config.set_timing_cache(cache, False) else None


def attach_cache(session: Session, config: Any) -> tuple[Any, bool]:
    """Returns the cache, which must stay alive through the build, and whether a shared one had to be dropped."""
    paths = session.setup.input_paths
    path = paths.get("timing_cache") or paths.get("shared_timing_cache")
    session.show_phase(LOADING_PHASE)
    cache = _load(session.logger, config, Path(path).read_bytes() if path else b"")
    session.show_phase("Configuring the builder")
    if cache is not None:
        return cache, False
    if "timing_cache" in paths:
        raise not_honoured("timing_cache", "it is corrupt, or was made on another GPU or TensorRT version")
    say("The shared timing cache is corrupt or does not match this device; starting a new one.", "W")
    cache = _load(session.logger, config, b"")
    if cache is None:
        raise not_honoured("the timing cache", "even an empty one is refused")
    return cache, True


def save_cache(session: Session, config: Any) -> None:
    (session.work_dir / CACHE_FILENAME).write_bytes(config.get_timing_cache().serialize())


def merge_caches(task: MergeCaches) -> None:
    """Adds the fleet's current entries to those of the build that has just ended."""
    session = Session(task)
    builder = session.trt.Builder(session.logger)
    config = builder.create_builder_config()
    path = session.work_dir / CACHE_FILENAME
    ours = config.create_timing_cache(path.read_bytes())
    theirs = config.create_timing_cache(Path(task.input_paths["shared_timing_cache"]).read_bytes())
    if theirs is not None and ours.combine(theirs, False):  # otherwise theirs is corrupt, and ours replaces it
        path.write_bytes(ours.serialize())
