"""The fleet's timing cache for a target: fetched before a build, and merged after it. It never fails a build."""

import logging
from functools import partial
from typing import Any

from engine_service.children.exchange import ChildDied
from engine_service.errors import ServiceError
from engine_service.wire.builds import TimingCacheUse
from workers.builder.timing_cache import CACHE_FILENAME, LOADING_PHASE
from workers.workbench import Workbench

logger = logging.getLogger(__name__)

_INPUT_NAME = "shared_timing_cache"
_MERGE_TRIES = 8


class SharedTimingCache:
    def __init__(self, bench: Workbench) -> None:
        options = bench.client.assignment.options
        self._bench = bench
        self._has_cache = bench.installation.target.builder == "tensorrt" and options.builder_cache
        # A user's own cache may have been edited, and pinning edits one, so neither may reach other builds.
        self._is_shared = (
            self._has_cache and options.shared_timing_cache and not (options.timing_cache or options.pin_tactics)
        )
        self._fetched_sha256: str | None = None
        self._crashed_the_builder = False

    def fetch(self) -> None:
        bench = self._bench
        bench.input_paths.pop(_INPUT_NAME, None)
        if not self._is_shared:
            return
        try:
            current = bench.lease.persist(bench.client.current_timing_cache)
            self._fetched_sha256 = current.sha256 if current else None
            if current:
                bench.fetch_input(_INPUT_NAME, current)
        except ServiceError as error:  # it was replaced just now, or is damaged
            logger.warning("Going on without the shared timing cache: %s", error)

    def drop_if_to_blame(self, died: ChildDied) -> bool:
        bench = self._bench
        if died.child_exit.stopped or bench.lease.phase != LOADING_PHASE or _INPUT_NAME not in bench.input_paths:
            return False
        bench.say("The builder died while loading the shared timing cache; building again without it.")
        del bench.input_paths[_INPUT_NAME]
        self._crashed_the_builder = True
        return True

    def record_use(self, answer: dict[str, Any]) -> None:
        bench = self._bench
        if not self._has_cache:
            return
        started_from = (
            "own" if "timing_cache" in bench.input_paths else "shared" if _INPUT_NAME in bench.input_paths else "empty"
        )
        was_dropped = self._crashed_the_builder or answer["timing_cache_dropped"]
        bench.report.timing_cache = TimingCacheUse(
            started_from="dropped" if was_dropped else started_from, builder_time_s=answer["builder_time_s"]
        )
        if not self._is_shared:
            bench.offer("timing-cache")

    def contribute(self) -> None:
        """Compare and swap: if another worker has written meanwhile, its entries are merged in and it starts over."""
        bench, use = self._bench, self._bench.report.timing_cache
        if not (self._is_shared and use):
            return
        bench.lease.show_phase("Sharing the timing cache")
        path = bench.children.scratch_dir / CACHE_FILENAME
        for _ in range(_MERGE_TRIES):
            try:
                if bench.lease.persist(partial(bench.client.replace_timing_cache, path, self._fetched_sha256)):
                    use.contributed = True
                    return
                self.fetch()
                if _INPUT_NAME in bench.input_paths:
                    bench.ask_builder("merge_caches")
            except (ServiceError, ChildDied) as error:
                logger.warning("Could not share the timing cache: %s", error)
                return
