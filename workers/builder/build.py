"""Parses a model and builds its engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .config import configure
from .console import make_logger, make_progress_monitor, say, show_phase
from .dialect import Dialect
from .engine_file import build_to_file, check_header
from .failure import BuildFailure, not_honoured
from .network import apply_formats, inputs_of, mark_debug_tensors, outputs_of
from .profiles import add_profiles

_SEE_LOG = "The log has the builder's own words."


class Session:
    """Holds TensorRT's objects, which must outlive everything that was made with them."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.options: dict[str, Any] = request["options"]
        self.work_dir = Path(request["work_dir"])
        self.phase_path = Path(request["phase_path"])
        self.dialect = Dialect(request["target"]["builder"])
        say(f"TensorRT version: {self.dialect.version}")
        if self.dialect.version != request["target"]["version"]:
            raise BuildFailure(
                "builder-changed",
                f"The worker announced version {request['target']['version']}, but now has {self.dialect.version}.",
                "Restart the worker, and submit the build for its new target.",
            )
        trt = self.dialect.trt
        self.logger = make_logger(trt)
        trt.init_libnvinfer_plugins(self.logger, "")
        self.builder = trt.Builder(self.logger)
        self.config = self.builder.create_builder_config()
        self.network = self.builder.create_network(
            self.dialect.network_flags(self.options.get("strongly_typed", False))
        )
        self.parser = trt.OnnxParser(self.network, self.logger)

    def parse(self, model_path: str) -> None:
        show_phase(self.phase_path, "Parsing the model")
        if self.parser.parse_from_file(model_path):
            return
        errors = [str(self.parser.get_error(index)) for index in range(self.parser.num_errors)]
        for error in errors:
            say(error, "E")
        message = f"The ONNX parser rejected the model: {errors[0] if errors else 'it gave no reason'}"
        raise BuildFailure("parse-failed", message, _SEE_LOG, see_log=True)


def build(request: dict[str, Any]) -> dict[str, Any]:
    session = Session(request)
    session.parse(request["model_path"])
    dialect, network, config = session.dialect, session.network, session.config
    errors_before = len(session.logger.errors)
    configure(dialect, config, session.options)
    apply_formats(dialect, network, session.options, strongly_typed=True)
    mark_debug_tensors(network, session.options)
    profiles = add_profiles(session.builder, network, config, session.options.get("profiles", []))
    if complaints := session.logger.errors[errors_before:]:
        raise not_honoured("an option", complaints[0])
    engine_path = session.work_dir / "engine"
    _run_builder(session, engine_path)
    del profiles
    return {
        "inputs": [_describe(tensor) for tensor in inputs_of(network)],
        "outputs": [_describe(tensor) for tensor in outputs_of(network)],
        "compute_capabilities": sorted(set(check_header(dialect, engine_path)) - session.logger.excluded_capabilities),
        "check": "Not run: only its header was checked.",
    }


def _run_builder(session: Session, engine_path: Path) -> None:
    show_phase(session.phase_path, "Building engine")
    monitor = None
    if session.dialect.has("IBuilderConfig", "progress_monitor"):
        monitor = session.config.progress_monitor = make_progress_monitor(session.dialect.trt, session.phase_path)
    built = build_to_file(session.dialect, session.builder, session.network, session.config, engine_path)
    if monitor is not None:
        monitor.finished.set()
    if session.logger.write_error:
        raise session.logger.write_error
    if not built:
        reason = next(iter(session.logger.errors), "it gave no reason")
        raise BuildFailure("build-failed", f"The builder made no engine: {reason}", _SEE_LOG, see_log=True)


def _describe(tensor: Any) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "type": tensor.dtype.name,
        "shape": list(tensor.shape),
        "is_shape_tensor": bool(tensor.is_network_input and tensor.is_shape_tensor),
    }
