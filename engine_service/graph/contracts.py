"""What goes into and comes out of the child processes that handle ONNX. Importing this does not import onnx."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, computed_field

from engine_service.errors import Finding
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target

REWRITE_VERSION = 2
"""Raise it when a change alters a cut or a conversion, or corrects a repair. Older engines are then not reused.

A new repair, or another form of one, needs no new version: any graph that a repair writes is equal to the model.
"""
PREFLIGHT_VERSION = 4
"""Raise it when a change alters what preflight answers, since those answers are stored."""
EDIT_CODES = ("model-cut", "shapes-fixed")
"""Of the changes that are listed among a build's repairs, those that the user asked for."""
DECOMPOSED_ATTENTION = "attention-decomposed"
"""The repair that changes no node, but lets the builder split Attention where it has no fused kernel."""


class TensorInfo(BaseModel):
    name: str
    type: str
    """ONNX's name for the element type, such as FLOAT; or SEQUENCE, MAP or OPTIONAL."""
    shape: list[int | str | None] | None
    """A dynamic axis is its name, or null if it has none. The whole shape is null if even the rank is unknown."""


class ExternalFile(BaseModel):
    location: str
    """Relative to the model's folder, normalised."""
    min_size_bytes: int


class ModelDescription(BaseModel):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    ir_version: int
    opsets: dict[str, int]
    producer: str
    operators: dict[str, int]
    external_files: list[ExternalFile]


class Unpacked(BaseModel):
    model_path: Path
    files: dict[str, Path]
    """By location, relative to the model."""


class UnpackRequest(BaseModel):
    function: ClassVar = "engine_service.graph.archives:unpack"
    result_type: ClassVar = Unpacked

    archive_path: Path
    output_dir: Path
    max_bytes: int


class Described(BaseModel):
    description: ModelDescription
    graph_sha256: str
    """The same for files that differ only in doc strings, metadata, producer and the names of their data files."""


class DescribeRequest(BaseModel):
    function: ClassVar = "engine_service.graph.describe:describe"
    result_type: ClassVar = Described

    model_path: Path
    outline_path: Path
    """Where to write the graph without its weights, which is all that preflight reads."""


class Preflight(BaseModel):
    findings: list[Finding]
    """Those of severity `error` block the build."""
    options: BuildOptions
    """With `dims` expanded into profiles, and without shapes that only repeat what the model says."""
    repairable: bool = False
    """The model has a fault that a repair can mend, should the builder reject it."""
    repair_first: bool = False
    """The builder is sure to refuse the model as it is, or to misread it."""

    @property
    def is_complete(self) -> bool:
        return all(finding.code != "check-skipped" for finding in self.findings)


class PreflightRequest(BaseModel):
    function: ClassVar = "engine_service.graph.preflight.run:preflight"
    result_type: ClassVar = Preflight

    outline_path: Path
    file_sizes_bytes: dict[str, int]
    """The external data files that came with the model, by location."""
    options: BuildOptions
    target: Target
    samples_path: Path | None = None


class OutputError(BaseModel):
    name: str
    cosine: float | None
    """The worst over all samples; null if the output held NaN or infinity where the original did not."""
    max_abs_error: float | None
    relative_error: float | None
    """The error's L2 norm as a share of the original's."""


class Accuracy(BaseModel):
    status: Literal["passed", "failed", "not-run"]
    compared: str
    """What was compared with what."""
    inputs: Literal["samples", "synthetic"] | None = None
    sample_count: int = 0
    min_cosine: float | None = None
    outputs: list[OutputError] = []
    reason: str | None = None
    """Why it was not run."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        if self.status == "not-run":
            return f"not checked: {self.reason}"
        cosines = [f"{out.name} {'not finite' if out.cosine is None else round(out.cosine, 6)}" for out in self.outputs]
        inputs = "your samples" if self.inputs == "samples" else "synthetic inputs"
        return f"{self.status}, cosine {', '.join(cosines)} ({self.compared}, on {inputs})"


class Repair(BaseModel):
    code: str
    message: str
    nodes: list[str]
    check: Accuracy | None = None


class Batch(BaseModel):
    """One set of inputs that fits the first profile, as .npy files by tensor name."""

    inputs: dict[str, Path]
    expected: dict[str, Path] = {}
    """The unconverted model's outputs under ONNX Runtime; empty for batches that only calibrate."""


class Preparation(BaseModel):
    model_path: Path | None
    """The rewritten model in `output_dir`, with any external data beside it; null if nothing had to change."""
    repairs: list[Repair] = []
    findings: list[Finding] = []
    accuracy: Accuracy | None = None
    fp32_nodes: list[str] = []
    """Where builder flags set the precision: the nodes that must stay in FP32."""
    batches: list[Batch] = []
    no_reference_reason: str | None = None
    """Why no batch has expected outputs."""

    @property
    def decomposes_attention(self) -> bool:
        return any(repair.code == DECOMPOSED_ATTENTION for repair in self.repairs)


class PrepareRequest(BaseModel):
    function: ClassVar = "engine_service.graph.prepare:prepare"
    result_type: ClassVar = Preparation

    model_path: Path
    """External data lies beside it."""
    output_dir: Path
    options: BuildOptions
    target: Target
    repair: bool
    """The builder has refused the model as it is, or is sure to."""
    refused_operators: list[str] = []
    """Those that the builder named when it refused."""
    samples_path: Path | None = None
    export_batches: bool = False
    """The builder's process will calibrate or run the engine, and needs inputs and reference outputs."""


class Verdict(BaseModel):
    accuracy: Accuracy
    findings: list[Finding] = []


class EngineOutputsRequest(BaseModel):
    function: ClassVar = "engine_service.graph.accuracy.export:compare_engine_outputs"
    result_type: ClassVar = Verdict

    COMPARED: ClassVar[str] = "the engine against the unconverted model under ONNX Runtime"

    batches: list[Batch]
    outputs: list[dict[str, Path]]
    """What the engine computed for each batch."""
    options: BuildOptions
