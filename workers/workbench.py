"""What every step of an attempt works with."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from engine_service.children.exchange import ChildContext
from engine_service.client.work import AttemptClient
from engine_service.errors import Finding, Problem, ServiceError
from engine_service.graph.contracts import REWRITE_VERSION
from engine_service.wire.common import StoredFile
from engine_service.wire.work import AttemptReport, OutputRole
from workers.builder.console import log_line
from workers.discovery import Installation
from workers.lease import Lease


class BuilderRefused(ServiceError):
    """TensorRT itself said no, so its log probably holds a better reason."""


@dataclass
class Workbench:
    """Steps fill `report` and `outputs` as they go, so that a failure keeps what was learnt before it."""

    client: AttemptClient
    lease: Lease
    installation: Installation
    children: ChildContext
    report: AttemptReport = field(
        default_factory=lambda: AttemptReport(outcome="failed", log_size_bytes=0, rewrite_version=REWRITE_VERSION)
    )
    outputs: dict[OutputRole, Path] = field(default_factory=dict)
    engine_sha256: str | None = None
    """Of the bytes as they left the builder."""
    input_paths: dict[str, Path] = field(default_factory=dict)

    def fetch_input(self, name: str, file: StoredFile) -> None:
        path = self.children.scratch_dir / f"given-{name}"
        self.download(file, path)
        self.input_paths[name] = path

    def download(self, file: StoredFile, destination: Path) -> None:
        self.lease.persist(partial(self.client.download_input, file, destination))

    def offer(self, role: OutputRole) -> None:
        """The builder's process names its files after their roles."""
        if (path := self.children.scratch_dir / role).exists():
            self.outputs[role] = path

    def say(self, text: str) -> None:
        self.children.output.write(log_line("engine-service", "I", text))

    def record(self, findings: list[Finding]) -> None:
        """A finding of severity `error` fails the build."""
        self.report.findings += [finding for finding in findings if finding.severity != "error"]
        for fatal in (finding for finding in findings if finding.severity == "error"):
            raise ServiceError(fatal.code, fatal.message, fatal.hint, fatal.evidence)

    def ask_builder(self, task: str, context: ChildContext | None = None, **details: Any) -> dict[str, Any]:
        options = self.client.assignment.options
        request = {
            "task": task,
            "target": self.installation.target.model_dump(mode="json"),
            "options": options.non_defaults() | {"profiling_verbosity": options.profiling_verbosity},
            "plugin_paths": {name: str(path) for name, path in self.installation.plugin_paths.items()},
            "input_paths": {name: str(path) for name, path in self.input_paths.items()},
            "work_dir": str(self.children.scratch_dir),
            "phase_path": str(self.lease.phase_path),
            **details,
        }
        answer = self.installation.ask(request, context or self.children)
        if "error" in answer:
            raise (BuilderRefused if answer["error_is_fallback"] else ServiceError).of(
                Problem.from_json(answer["error"])
            )
        result: dict[str, Any] = answer["result"]
        return result
