"""Builds, from the request to the manifest."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from engine_service.buildlog.report import Memory
from engine_service.errors import Finding, Problem
from engine_service.graph.contracts import Accuracy, Repair
from engine_service.options.build_options import BuildOptions
from engine_service.options.routing import TargetRequirements
from engine_service.options.targets import Target
from engine_service.options.validation import validated
from engine_service.wire.common import Name, RequestBody, StoredFile
from engine_service.wire.names import ACTIVE_STATES, AttemptOutcome, BuildState, split_labels

LabelKey = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f=]{1,100}$")]
LabelValue = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{0,500}$")]
Labels = Annotated[dict[LabelKey, LabelValue], Field(max_length=64)]


class _Labelled(BaseModel):
    labels: Labels


def read_labels(pairs: Iterable[str]) -> dict[str, str]:
    return validated(_Labelled, {"labels": split_labels(pairs)}).labels


class BuildRequest(RequestBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
                    "name": "detector",
                    "labels": {"release": "candidate"},
                    "options": {
                        "precision": "fp16",
                        "workspace": "2G",
                        "shapes": {"images": {"min": "1x3x640x640", "opt": "4x3x640x640", "max": "8x3x640x640"}},
                    },
                },
                {
                    "model": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
                    "trtexec": "--fp16 --shapes=images:4x3x640x640",
                },
            ]
        }
    )

    model: Name
    """The id of an uploaded model."""
    options: BuildOptions = BuildOptions()
    trtexec: str = ""
    """Flags, or a whole pasted command line. They add to `options`."""
    target: Name | TargetRequirements | None = None
    """A target's id, or what the target must be like."""
    name: Name | None = None
    """The model's name by default."""
    labels: Labels = {}
    priority: int = Field(default=0, ge=-1000, le=1000)
    """Higher goes first."""
    timeout_s: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Counted from the start of an attempt."""
    cache: bool = True
    """False builds anew, even if the engine is stored or being built."""
    preflight: bool = True
    """False sends the model to the builder in spite of preflight's blockers."""


class BuildFilter(RequestBody):
    state: BuildState | None = None
    name: str | None = None
    model: str | None = None
    """A model's id."""
    target: str | None = None
    label: list[str] = Field(default=[], max_length=64)
    """KEY=VALUE, or KEY alone; all must match."""
    search: str | None = Field(default=None, max_length=500)
    """Text in the name or in a label's value."""


class ModelRef(BaseModel):
    id: str
    name: str


class EngineFile(StoredFile):
    filename: str


class Attempt(BaseModel):
    number: int
    worker_name: str
    started_at: datetime
    finished_at: datetime | None
    outcome: AttemptOutcome | None


class StateChange(BaseModel):
    at: datetime
    state: BuildState
    detail: str


class Measurement(BaseModel):
    """The engine, run on the worker's device. Times are GPU time for one inference, without host copies."""

    device: str
    input_shapes: dict[str, list[int]]
    runs: int
    min_ms: float
    median_ms: float
    mean_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    max_ms: float
    throughput_qps: float
    """With one inference in flight at a time."""
    accuracy: Accuracy

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        speed = f"median {self.median_ms:.3f} ms, p99 {self.p99_ms:.3f} ms, {self.throughput_qps:.0f} a second"
        return f"{speed} on {self.device}; outputs {self.accuracy.summary}"


class TimingCacheUse(BaseModel):
    started_from: Literal["shared", "own", "empty", "dropped"]
    """`dropped`: the shared cache was corrupt, and was started anew."""
    contributed: bool = False
    builder_time_s: float
    hits: int | None = None
    """Results that the log says came from the cache. TensorRT 8 does not log them."""
    tactics_timed: int | None = None


class Build(BaseModel):
    id: str
    name: str
    labels: dict[str, str]
    state: BuildState
    cached: bool
    """The engine was already stored."""
    shared: bool
    """It joined work that an identical request had started."""
    imported: bool
    pinned: bool
    submitted_by: str | None
    """The token's name."""
    model: ModelRef | None
    options: BuildOptions | None
    target: Target | None
    tensorrt_version: str | None
    """The target's, or for an import what its log states."""
    device: str | None
    trtexec: str | None
    """The command line that reproduces it."""
    priority: int
    timeout_s: float | None
    phase: str | None
    waiting: str | None
    """Why a queued build cannot start."""
    queue_position: int | None
    """1 is next."""
    estimated_build_time_s: float | None
    """The median of the last five builds of this model for this target; null if there are none."""
    latency_ms: float | None
    """Median GPU time, as measured here or as an imported log states it."""
    error: Problem | None
    findings: list[Finding]
    repairs: list[Repair]
    accuracy: Accuracy | None
    measurement: Measurement | None
    """Null if the engine was not run."""
    timing_cache: TimingCacheUse | None
    engine: EngineFile | None
    files: dict[str, StoredFile]
    """Other results, by role, such as `prepared-model`."""
    layer_count: int
    created_at: datetime
    finished_at: datetime | None
    build_time_s: float | None
    """What the work took when it was done; for a cached build, the time saved."""
    attempts: list[Attempt]
    events: list[StateChange]

    @property
    def worst_cosine(self) -> float | None:
        """The engine's where it was run, else the converted graph's. Outputs that are not finite count as -1."""
        checks = (self.measurement.accuracy if self.measurement else None, self.accuracy)
        outputs = next((check.outputs for check in checks if check and check.outputs), [])
        return min((-1.0 if output.cosine is None else output.cosine for output in outputs), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def precision(self) -> str | None:
        return self.options.precision_label if self.options else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def progress(self) -> str:
        queued = self.queue_position and f"number {self.queue_position} in the queue"
        estimate = (
            f"; earlier builds took about {self.estimated_build_time_s:.0f} s" if self.estimated_build_time_s else ""
        )
        return (self.waiting or self.phase or queued or self.state) + estimate

    @computed_field  # type: ignore[prop-decorator]
    @property
    def built_for(self) -> str:
        if self.target:
            return self.target.title
        stated = [self.tensorrt_version and f"TensorRT {self.tensorrt_version}", self.device]
        return " on ".join(filter(None, stated)) or "not stated"

    @property
    def has_ended(self) -> bool:
        return self.state not in ACTIVE_STATES


class Check(BaseModel):
    """What preflight makes of a request."""

    error: Problem | None
    """The refusal that submitting it would get."""
    findings: list[Finding]
    options: BuildOptions
    target: Target
    trtexec: str


class BuildList(BaseModel):
    builds: list[Build]


class EngineTensor(BaseModel):
    name: str
    type: str
    shape: list[int]
    """-1 is a dynamic axis."""
    is_shape_tensor: bool = False


class EngineFacts(BaseModel):
    """What the builder's process reports about the engine that it made."""

    inputs: list[EngineTensor]
    outputs: list[EngineTensor]
    compute_capabilities: list[int] = []
    check: str
    """How far the engine itself was checked."""


class Manifest(BaseModel):
    """What an engine needs in order to load, and how it was made."""

    build: str
    name: str
    engine: EngineFile
    loads_with: str
    """The runtime and hardware that it needs, in a sentence."""
    target: Target
    compute_capabilities: list[int]
    inputs: list[EngineTensor]
    outputs: list[EngineTensor]
    memory: Memory
    precision: str
    timing_only: bool
    """Its INT8 scales are invented, so its outputs are meaningless."""
    engine_check: str
    """How far the engine itself was checked."""
    model: ModelRef
    options: BuildOptions
    trtexec: str
    repairs: list[Repair]
    accuracy: Accuracy | None
    measurement: Measurement | None
    built_at: datetime
