"""The steps from an assignment to an engine on the worker's disk."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from engine_service.children.exchange import ChildContext, ask_child
from engine_service.client.work import AttemptClient
from engine_service.errors import Problem, ServiceError
from engine_service.wire.builds import EngineFacts
from engine_service.wire.common import StoredFile
from engine_service.wire.work import AttemptReport, OutputRole
from workers.discovery import Installation
from workers.lease import Lease
from workers.model_cache import ModelCache


@dataclass
class Pipeline:
    """Fills `report` and `outputs` as it goes, so that a failure keeps what was learnt before it."""

    client: AttemptClient
    lease: Lease
    installation: Installation
    models: ModelCache
    children: ChildContext
    report: AttemptReport = field(default_factory=lambda: AttemptReport(outcome="failed", log_size_bytes=0))
    outputs: dict[OutputRole, Path] = field(default_factory=dict)

    def run(self) -> None:
        self.lease.show_phase("Fetching the model")
        model_path = self.models.fetch(self.client.assignment, self._download)
        self.report.engine = EngineFacts.model_validate(self._ask_builder("build", model_path))
        self.outputs["engine"] = self.children.scratch_dir / "engine"
        self.report.outcome = "succeeded"

    def _download(self, file: StoredFile, destination: Path) -> None:
        self.lease.persist(partial(self.client.download_input, file, destination))

    def _ask_builder(self, task: str, model_path: Path) -> dict[str, Any]:
        options = self.client.assignment.options
        request = {
            "task": task,
            "target": self.installation.target.model_dump(mode="json"),
            "options": options.non_defaults() | {"profiling_verbosity": options.profiling_verbosity},
            "model_path": str(model_path),
            "work_dir": str(self.children.scratch_dir),
            "phase_path": str(self.lease.phase_path),
        }
        answer = ask_child(self.installation.command, request, self.children)
        if "error" in answer:
            self.report.error_is_fallback = answer["error_is_fallback"]
            raise ServiceError.of(Problem.from_json(answer["error"]))
        result: dict[str, Any] = answer["result"]
        return result
