"""The fleet's timing cache for a target: fetched before a build, and merged after it. It never fails a build."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from engine_service.children.tasks import ChildDied
from engine_service.errors import ServiceError
from engine_service.wire.builds import TimingCacheUse
from workers.attempt import Attempt
from workers.builder.tasks import Built, MergeCaches
from workers.builder.timing_cache import CACHE_FILENAME, LOADING_PHASE

logger = logging.getLogger(__name__)

_MERGE_TRIES = 8


@dataclass
class SharedCache:
    sha256: str | None = None
    inputs: dict[str, Path] = field(default_factory=dict)
    """The file, under the name by which the builder takes it; empty if there is none."""


def _has_cache(attempt: Attempt) -> bool:
    return attempt.installation.target.builder == "tensorrt" and attempt.options.builder_cache


def is_shared(attempt: Attempt) -> bool:
    # A user's own cache may have been edited, and pinning edits one, so neither may reach other builds.
    options = attempt.options
    return _has_cache(attempt) and options.shared_timing_cache and not (options.timing_cache or options.pin_tactics)


def fetch_shared(attempt: Attempt) -> SharedCache:
    shared = SharedCache()
    try:
        if is_shared(attempt) and (current := attempt.lease.persist(attempt.client.current_timing_cache)):
            shared.sha256 = current.sha256
            shared.inputs["shared_timing_cache"] = attempt.download(current, attempt.path("shared-timing-cache"))
    except ServiceError as error:  # it was replaced just now, or is damaged
        logger.warning("Going on without the shared timing cache: %s", error)
    return shared


def is_to_blame(attempt: Attempt, shared: SharedCache, died: ChildDied) -> bool:
    return bool(shared.inputs) and not died.child_exit.stopped and attempt.lease.phase == LOADING_PHASE


def share(attempt: Attempt, shared: SharedCache, built: Built) -> TimingCacheUse | None:
    """Adds the build's timings to the shared cache, if it may, and returns what became of the cache."""
    if not _has_cache(attempt):
        return None
    source = "own" if attempt.options.timing_cache else "shared" if shared.inputs else "empty"
    return TimingCacheUse(
        started_from="dropped" if built.timing_cache_dropped else source,
        builder_time_s=built.builder_time_s,
        contributed=is_shared(attempt) and _contribute(attempt, shared),
    )


def _contribute(attempt: Attempt, shared: SharedCache) -> bool:
    """Compares and swaps: if another worker has written meanwhile, its entries are merged in and it starts over."""
    attempt.lease.show_phase("Sharing the timing cache")
    try:
        for _ in range(_MERGE_TRIES):
            if attempt.lease.persist(
                partial(attempt.client.replace_timing_cache, attempt.path(CACHE_FILENAME), shared.sha256)
            ):
                return True
            if (shared := fetch_shared(attempt)).inputs:
                attempt.run_builder(MergeCaches(**attempt.setup(shared.inputs)))
    except (ServiceError, ChildDied) as error:
        logger.warning("Could not share the timing cache: %s", error)
    return False
