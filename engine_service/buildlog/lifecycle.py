"""Messages that open and close a run, and say what it ran on."""

import re

from engine_service.buildlog.draft import Draft, EngineDraft, Stage, TuningState
from engine_service.buildlog.messages import Message
from engine_service.buildlog.options import read_joined_options
from engine_service.buildlog.report import Phase
from engine_service.buildlog.rules import Match, Rules
from engine_service.buildlog.values import INTEGER, MIB, NUMBER, byte_count

RULES = Rules()

_VERSION = r"(\d{1,3}(?:\.\d{1,4}){1,3})"
_BANNER = r"TensorRT[\w-]*\.(\w+)(?: \[TensorRT[\w-]* v(\d{4,6})\])?(?: \[b\d+\])?(?: # (.*))?"
_PHASES = {
    "Graph construction and optimization completed in ": "graph-optimization",
    "Graph construction completed in ": "graph-construction",
    "Graph optimization time: ": "graph-optimization",
    "Formats and tactics selection completed in ": "tactic-selection",
    "Subgraph compilation completed in ": "compilation",
    "Calibration completed in ": "calibration",
    "Finished parsing network model. Parse time: ": "parsing",
    "Engine deserialized in ": "loading",
}


def _has_begun(draft: Draft, message: Message) -> bool:
    return draft.framed or draft.ended or draft.stage > Stage.SETUP


def _only_loads(command_line: str) -> bool:
    return "--loadEngine" in command_line and not re.search(r"--(?:onnx|uff|deploy)\b", command_line)


def _is_another_invocation(draft: Draft, message: Message) -> bool:
    """Loading an engine belongs to the build before it."""
    return _has_begun(draft, message) and not (draft.stage >= Stage.GENERATED and _only_loads(message.text))


def after_build(draft: Draft, message: Message) -> bool:
    if draft.verdict:
        return True
    return not draft.framed and (draft.stage == Stage.BUILT or (draft.gave_up and draft.stage > Stage.SETUP))


def after_generation(draft: Draft, message: Message) -> bool:
    return after_build(draft, message) or (not draft.framed and draft.stage == Stage.GENERATED)


def add_phase(draft: Draft, name: str, time_s: float, message: Message) -> None:
    for phase in draft.run.phases:
        if phase.name == name:
            phase.time_s = round(phase.time_s + time_s, 9)
            return
    draft.run.phases.append(Phase(name, time_s, message.line, message.column))


def _read_banner(draft: Draft, match: Match) -> None:
    run = draft.run
    tool, packed, command_line = match[2], match[3], match[4]
    run.tool = tool
    run.command_line = run.command_line or command_line
    if packed and not run.tensorrt_version:
        # v8510 is 8.5.10, and v101601 is 10.16.1.
        minor_digits = 1 if len(packed) == 4 else 2
        major, minor, patch = packed[: -2 - minor_digits], packed[-2 - minor_digits : -2], packed[-2:]
        run.tensorrt_version = f"{int(major)}.{int(minor)}.{int(patch)}"
    if command_line and _only_loads(command_line):
        draft.loading = True


@RULES.starting("&&&& RUNNING ", _BANNER, opens=_is_another_invocation)
def _opening_banner(draft: Draft, match: Match, message: Message) -> None:
    draft.framed = True
    if draft.verdict == "succeeded":
        draft.verdict = None
    _read_banner(draft, match)


@RULES.starting(
    ("&&&& PASSED ", "&&&& FAILED "),
    _BANNER,
    opens=lambda draft, _: draft.stage < Stage.GENERATED and draft.verdict is not None,
)
def _closing_banner(draft: Draft, match: Match, message: Message) -> None:
    _read_banner(draft, match)
    draft.verdict = "succeeded" if "PASSED" in match[1] and draft.verdict != "failed" else "failed"


@RULES.starting("RUNNING | Command: ", r"(?=.*(?:trt|engine|plan))(.*polygraphy.*)", opens=_has_begun)
def _polygraphy_start(draft: Draft, match: Match, message: Message) -> None:
    draft.run.tool, draft.run.command_line = "polygraphy", match[2]


@RULES.starting(("PASSED | ", "FAILED | "), r"(?:Runtime: \S+ \| )?Command: (.*)", proof=False)
def _polygraphy_end(draft: Draft, match: Match, message: Message) -> None:
    draft.run.tool, draft.run.command_line = "polygraphy", match[2]
    # After a build, FAILED is about the comparison of outputs.
    draft.verdict = "succeeded" if "PASSED" in match[1] or draft.stage == Stage.BUILT else "failed"


@RULES.starting("TensorRT: starting export with TensorRT ", _VERSION, opens=_has_begun)
def _ultralytics_start(draft: Draft, match: Match, message: Message) -> None:
    draft.framed = True
    draft.run.tool, draft.run.tensorrt_version = "ultralytics", match[2]


@RULES.starting("TensorRT: export success", rf"\D{{0,9}}({NUMBER})s")
def _ultralytics_success(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.BUILT)
    draft.verdict = "succeeded"


@RULES.starting(
    "TensorRT version",
    f":? {_VERSION}",
    opens=lambda draft, message: message.prefix.tool == "engine-service" and _has_begun(draft, message),
    proof=False,
)
@RULES.starting("Loaded Module: tensorrt", rf"\w* +\| Version: {_VERSION}")
def _version(draft: Draft, match: Match, message: Message) -> None:
    draft.run.tensorrt_version = match[2]
    if message.prefix.tool == "engine-service":
        draft.framed = True


@RULES.starting("Selected Device: ", r"(.{1,200})", proof=False)
def _device(draft: Draft, match: Match, message: Message) -> None:
    draft.run.device = match[2]


@RULES.starting("Compute Capability: ", r"(\d{1,2}\.\d)", proof=False)
def _compute_capability(draft: Draft, match: Match, message: Message) -> None:
    draft.run.compute_capability = match[2]


@RULES.starting("Device Global Memory: ", rf"({INTEGER}) MiB", proof=False)
def _device_memory(draft: Draft, match: Match, message: Message) -> None:
    draft.run.device_memory_bytes = byte_count(match[2], MIB)


@RULES.starting(tuple(_PHASES), f"({NUMBER})")
def _phase(draft: Draft, match: Match, message: Message) -> None:
    name = _PHASES[match[1]]
    add_phase(draft, name, float(match[2]), message)
    if name == "calibration":
        draft.calibrating = False
        draft.outlive_errors()
    elif name == "loading":
        _loaded(draft, match, message)
    elif name == "tactic-selection":
        draft.tuning.contest = None
        draft.outlive_errors()


@RULES.starting("Start parsing network model")
@RULES.starting(("cache file not found, profiling", "Trying to create engine from model"), opens=after_generation)
def _start_parsing(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.PARSING)


@RULES.starting(("Building engine with configuration", "building CUDA engine"), opens=after_build)
@RULES.starting("device ", r"\w+, building CUDA engine", opens=after_build)
def _start_building(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.OPTIMIZING)
    if match[1].startswith("Building"):
        draft.run.tool, draft.block = "polygraphy", "configuration"
        read_joined_options(draft, message.text[match.end() :])


@RULES.starting(("Local timing cache in use", "Global timing cache in use"), opens=after_build)
def _start_tuning(draft: Draft, match: Match, message: Message) -> None:
    if draft.stage == Stage.GENERATED:
        _start_rival_engine(draft, None)
    draft.reach(Stage.TUNING)
    draft.run.options["Timing cache"] = match[1].split()[0].lower()


@RULES.starting("Constructing optimization profile number ", r"(\d{1,4})")
def _start_profile(draft: Draft, match: Match, message: Message) -> None:
    draft.profiles = max(draft.profiles, int(match[2]) + 1)


@RULES.starting("Building graph using backend strategy ", r"(\d{1,4})", opens=after_build)
def _start_strategy(draft: Draft, match: Match, message: Message) -> None:
    if draft.engine.strategy is None:
        draft.engine.strategy = match[2]
        draft.shared_passes = len(draft.engine.passes)
    else:
        _start_rival_engine(draft, match[2])


def _start_rival_engine(draft: Draft, strategy: str | None) -> None:
    draft.engine = EngineDraft(strategy, passes=draft.engine.passes[: draft.shared_passes])
    draft.stage = Stage.OPTIMIZING


@RULES.starting(("Use backend strategy ", "Chose this engine with backend strategy "))
def _keep_engine(draft: Draft, match: Match, message: Message) -> None:
    draft.kept_engine = draft.engine


@RULES.starting(("Starting Calibration", "Calibrated batch "))
def _calibration(draft: Draft, match: Match, message: Message) -> None:
    if not draft.calibrating:
        # The engine so far was only built to run the calibration data.
        draft.stage, draft.calibrating = Stage.OPTIMIZING, True
        draft.engine, draft.kept_engine, draft.tuning.contest = EngineDraft(), None, None
        draft.brief_listing, draft.detailed_listing = [], []
        draft.tuning = TuningState(contests=draft.tuning.contests, kernels=draft.tuning.kernels)


@RULES.starting("Detected ", r"\d+ inputs and \d+ output network tensors", opens=after_build)
def _bindings_counted(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.TUNING)
    draft.outlive_errors()
    draft.counted_bindings = True


@RULES.starting("Engine generation completed in ", f"({NUMBER})", opens=after_build)
def _generated(draft: Draft, match: Match, message: Message) -> None:
    add_phase(draft, "engine-generation", float(match[2]), message)
    draft.reach(Stage.GENERATED)


@RULES.starting(("Engine built in ", "Finished engine building in "), f"({NUMBER}) sec")
def _built_in(draft: Draft, match: Match, message: Message) -> None:
    # trtexec 8 prints this after a load too, and after a failed build.
    if draft.gave_up or (draft.loading and draft.stage == Stage.SETUP):
        return
    draft.run.build_time_s = draft.run.build_time_s or float(match[2])
    draft.reach(Stage.BUILT)


@RULES.starting("device ", r"\w+, completed building CUDA engine")
@RULES.starting(("completed building CUDA engine", "serialize cuda engine to file"))
def _built(draft: Draft, match: Match, message: Message) -> None:
    draft.reach(Stage.BUILT)


@RULES.starting("Build TRT engine elapsed time: ", r"(\d{1,4}):(\d\d):(\d\d\.?\d{0,9})")
def _torch_built(draft: Draft, match: Match, message: Message) -> None:
    draft.run.build_time_s = int(match[2]) * 3600 + int(match[3]) * 60 + float(match[4])
    draft.reach(Stage.BUILT)


@RULES.starting(("[MemUsageChange] ", "[MemUsageSnapshot] "), r"(.{0,60})")
def _memory_use(draft: Draft, match: Match, message: Message) -> None:
    draft.reports_memory_use = True
    if match[2].startswith(("TensorRT-managed allocation in building engine", "Builder end")):
        # The builder also writes these as it unwinds from a failure.
        if not draft.has_standing_error:
            draft.reach(Stage.BUILT)
    elif re.search("in engine deserial|deserializeCudaEngine end|in IExecutionContext", match[2]):
        _loaded(draft, match, message)


@RULES.starting("Loaded engine size: ", rf"({NUMBER}) Mi?B")
def _start_loading(draft: Draft, match: Match, message: Message) -> None:
    if draft.stage == Stage.GENERATED:
        draft.reach(Stage.BUILT)
    draft.loading = True
    memory = draft.run.memory
    memory.engine_bytes = memory.engine_bytes or byte_count(match[2], MIB) or None


@RULES.starting(("Deserialization required ", "Deserialize required ", "deserialized trt engine from"))
def _loaded(draft: Draft, match: Match, message: Message) -> None:
    if draft.loading or draft.stage == Stage.SETUP:
        draft.loaded = True
        if draft.stage in (Stage.SETUP, Stage.BUILT):
            draft.outlive_errors()
