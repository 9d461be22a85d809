"""TensorRT, started for one task."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .console import make_logger, say, show_phase
from .dialect import Dialect
from .failure import BuildFailure
from .plugins import load_plugin_library


class Session:
    """Holds the logger and plugins, which must outlive everything that is made with them."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.options: dict[str, Any] = request["options"]
        self.work_dir = Path(request["work_dir"])
        self.dialect = Dialect(request["target"]["builder"])
        if self.dialect.version != request["target"]["version"]:
            raise BuildFailure(
                "builder-changed",
                f"The worker announced version {request['target']['version']}, but now has {self.dialect.version}.",
                "Restart the worker, and submit the build for its new target.",
            )
        self.trt = self.dialect.trt
        self.logger = make_logger(self.trt)
        self._libraries: list[Any] = []

    def open_run(self) -> None:
        """The log's reader takes these lines for the start of a build."""
        say(f"TensorRT version: {self.dialect.version}")
        if self.request["target"].get("gpu"):
            say(f"Selected Device: {self.request['target']['gpu']}")

    def load_plugins(self, names: list[str]) -> None:
        self.trt.init_libnvinfer_plugins(self.logger, "")
        self._libraries += [load_plugin_library(self.dialect, self.request["plugin_paths"][name]) for name in names]

    def show_phase(self, phase: str) -> None:
        show_phase(Path(self.request["phase_path"]), phase)

    @property
    def is_strongly_typed(self) -> bool:
        return self.dialect.strongly_typed_only or bool(self.options.get("strongly_typed"))
