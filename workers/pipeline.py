"""The steps from an assignment to an engine on the worker's disk."""

import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from engine_service.children.exchange import ChildContext, ask_child
from engine_service.client.work import AttemptClient
from engine_service.errors import Problem, ServiceError
from engine_service.graph.contracts import Preparation, PrepareRequest
from engine_service.graph.tasks import run_task
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target
from engine_service.wire.builds import OUTPUT_FILENAMES, EngineFacts
from engine_service.wire.common import StoredFile
from engine_service.wire.work import AttemptReport, OutputRole
from workers.builder.console import log_line
from workers.discovery import Installation
from workers.lease import Lease
from workers.model_cache import ModelCache


def needs_preparation(options: BuildOptions, target: Target) -> bool:
    types_asked = any(entry.type for entry in (*options.input_formats, *options.output_formats))
    rewrites = target.is_strongly_typed(options) and (types_asked or options.layer_precisions)
    edits = options.cut_inputs or options.cut_outputs or options.fixed_shapes
    return bool(rewrites or edits or options.reduced_precisions)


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
    _input_paths: dict[str, Path] = field(default_factory=dict)

    def run(self) -> None:
        assignment = self.client.assignment
        self.lease.show_phase("Fetching the model")
        model_path = self.models.fetch(assignment, self._download)
        for option, file in assignment.input_files.items():
            self._input_paths[option] = self.children.scratch_dir / f"given-{option}"
            self._download(file, self._input_paths[option])
        # The builder judges the model as it is first, so that nothing is repaired without need.
        try:
            self._prepare_and_build(model_path, repair=False)
        except ServiceError as rejection:
            if not (assignment.repairable and self.report.error_is_fallback):
                raise
            self._say(f"Rejected as it is ({rejection.problem.code}); trying the repairs that fit.")
            self._prepare_and_build(model_path, repair=True)
        self.report.outcome = "succeeded"

    def _prepare_and_build(self, model_path: Path, *, repair: bool) -> None:
        self.report.error_is_fallback = False
        self.outputs.clear()
        preparation = self._prepare(model_path, repair=repair)
        facts = self._ask_builder("build", preparation.model_path or model_path, preparation)
        self.report.engine = EngineFacts.model_validate(facts)
        self.outputs["engine"] = self.children.scratch_dir / "engine"

    def _prepare(self, model_path: Path, *, repair: bool) -> Preparation:
        options, target = self.client.assignment.options, self.installation.target
        if not (repair or needs_preparation(options, target)):
            return Preparation(model_path=None)
        self.lease.show_phase("Preparing the graph")
        request = PrepareRequest(
            model_path=model_path,
            output_dir=Path(tempfile.mkdtemp(dir=self.children.scratch_dir)),
            options=options,
            target=target,
            repair=repair,
            samples_path=self._input_paths.get("samples"),
        )
        preparation = run_task(request, Preparation, self.children)
        self.report.repairs, self.report.accuracy = preparation.repairs, preparation.accuracy
        self.report.findings = [finding for finding in preparation.findings if finding.severity != "error"]
        if preparation.model_path:
            self.outputs["prepared-model"] = preparation.model_path
            if (data_path := preparation.model_path.with_name(OUTPUT_FILENAMES["prepared-data"])).exists():
                self.outputs["prepared-data"] = data_path
        for fatal in (finding for finding in preparation.findings if finding.severity == "error"):
            raise ServiceError(fatal.code, fatal.message, fatal.hint, fatal.evidence)
        return preparation

    def _download(self, file: StoredFile, destination: Path) -> None:
        self.lease.persist(partial(self.client.download_input, file, destination))

    def _say(self, text: str) -> None:
        self.children.output.write(log_line("engine-service", "I", text))

    def _ask_builder(self, task: str, model_path: Path, preparation: Preparation) -> dict[str, Any]:
        options = self.client.assignment.options
        request = {
            "task": task,
            "target": self.installation.target.model_dump(mode="json"),
            "options": options.non_defaults() | {"profiling_verbosity": options.profiling_verbosity},
            "model_path": str(model_path),
            "work_dir": str(self.children.scratch_dir),
            "phase_path": str(self.lease.phase_path),
            **preparation.model_dump(mode="json", include={"fp32_nodes", "batches"}),
        }
        answer = ask_child(self.installation.command, request, self.children)
        if "error" in answer:
            self.report.error_is_fallback = answer["error_is_fallback"]
            raise ServiceError.of(Problem.from_json(answer["error"]))
        result: dict[str, Any] = answer["result"]
        return result
