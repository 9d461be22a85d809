"""Compares preflight with the real TensorRT-RTX builder on the node cases of onnx.backend.test.

usage: python benchmarks/preflight_node_cases.py FOLDER [--list]

FOLDER keeps the models and the builder's answers, so that only the first run pays for the builds.
"""

import argparse
import json
import os
import re
import signal
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
import tensorrt_rtx

from engine_service.findings.causes import NODE_REJECTED, UNKNOWN
from engine_service.findings.explain import explain_own_build
from engine_service.graph.contracts import DescribeRequest, PreflightRequest
from engine_service.graph.describe import describe
from engine_service.graph.preflight.run import preflight
from engine_service.graph.walk import all_nodes
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target
from workers.builder.main import answer

BUILD_LIMIT_S = 30
TARGET = Target(builder="tensorrt-rtx", version=tensorrt_rtx.__version__, platform="any", strongly_typed_only=True)


def write_cases(folder):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases():
            onnx.save(case.model, folder / f"{case.name}.onnx")


def builds(model_path, scratch):
    """In a fork, since a model can crash the builder. Its log goes beside the model."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    succeeded = False
    try:
        log = os.open(model_path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.alarm(BUILD_LIMIT_S)
        request = {"task": "build", "target": TARGET.model_dump(), "options": {}, "model_path": str(model_path)}
        succeeded = "result" in answer(request | {"work_dir": str(scratch), "phase_path": str(scratch / "phase")})
    finally:
        os._exit(not succeeded)


def builder_outcomes(folder, scratch):
    outcomes_path = folder / "outcomes.json"
    if not outcomes_path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_cases(folder)
        outcomes = {path.stem: builds(path, scratch) for path in sorted(folder.glob("*.onnx"))}
        outcomes_path.write_text(json.dumps(outcomes))
    return json.loads(outcomes_path.read_text())


def preflight_findings(model_path, scratch):
    """With repair off, so that preflight judges the very model that the builder was given."""
    outline_path = scratch / "outline.onnx"
    describe(DescribeRequest(model_path=model_path, outline_path=outline_path))
    options = BuildOptions(repair=False)
    request = PreflightRequest(outline_path=outline_path, file_sizes_bytes={}, options=options, target=TARGET)
    return preflight(request).findings


def log_names_place_and_cause(model_path):
    """The explained error has a known cause, and its message names a node's operator, a node or an input."""
    error = explain_own_build([model_path.with_suffix(".log").read_bytes()], succeeded=False).error
    if error is None or error.code in (UNKNOWN.code, NODE_REJECTED.code):
        return False
    model = onnx.load(model_path)
    names = {name for node in all_nodes(model) for name in (node.name, node.op_type) if name}
    places = [rf"\b{re.escape(name)}\b" for name in names]
    places += [rf"(?i:input|tensor)\W+{re.escape(value.name)}\b" for value in model.graph.input]
    return bool(re.search("|".join(places), error.message))


def judge(model_path, built, scratch):
    findings = preflight_findings(model_path, scratch)
    errors = [finding for finding in findings if finding.severity == "error"]
    if any(finding.code == "check-skipped" for finding in findings):
        yield "a check could not finish"
    if built:
        yield "built"
        if errors:
            yield "false refusal"
        elif findings:
            yield "built, with a warning"
        return
    yield "failed"
    if any(item.subject for error in errors for item in error.evidence):
        yield "named by preflight"
        yield "named by preflight or the log"
    elif log_names_place_and_cause(model_path):
        yield "named by preflight or the log"
    else:
        yield "named by neither"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="name each case that falls short")
    arguments = parser.parse_args()
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name, built in builder_outcomes(arguments.folder, Path(scratch)).items():
            for verdict in judge(arguments.folder / f"{name}.onnx", built, Path(scratch)):
                counts[verdict] += 1
                if arguments.list and verdict in ("false refusal", "named by neither", "a check could not finish"):
                    print(f"{verdict}: {name}")
    print(f"onnx {onnx.__version__}, {TARGET.title}: {counts['built']} cases built, {counts['failed']} failed")
    for verdict in ("false refusal", "built, with a warning", "a check could not finish"):
        print(f"{verdict}: {counts[verdict]}")
    for verdict in ("named by preflight", "named by preflight or the log"):
        print(f"{verdict}: {counts[verdict]} ({counts[verdict] / counts['failed']:.1%} of failures)")
    return int(counts["false refusal"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
