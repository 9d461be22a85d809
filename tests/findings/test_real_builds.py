"""Logs that TensorRT-RTX writes during the test."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import onnx.parser
import pytest

from engine_service.findings.explain import explain, explain_own_build

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed")

SHARED_MODELS = Path(__file__).parents[3] / "shared" / "models"
SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
BATCHES = ["--minShapes=x:1x4", "--optShapes=x:1x4", "--maxShapes=x:8x4"]


def build(model, *flags):
    command = [sys.executable, Path(__file__).with_name("rtx_build.py"), model, *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=120)
    run = explain_own_build([done.stdout], succeeded=done.returncode == 0)
    assert explain([done.stdout]).runs[-1].outcome == run.outcome
    return run


@pytest.fixture
def model(tmp_path):
    def save(graph, opset=21):
        parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> net {graph}')
        for node in parsed.graph.node:
            node.name = f"make_{node.output[0]}"
        onnx.save(parsed, tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save


def test_a_healthy_build_has_layers_and_no_findings():
    run = build(SQUEEZENET)
    assert (run.outcome, run.findings, run.counts.tactic_timings) == ("succeeded", [], 0)
    assert [(tensor.name, tensor.dims) for tensor in run.inputs] == [("data_0", [1, 3, 224, 224])]
    stubs = [layer for layer in run.layers if layer.chosen_at_load]
    assert stubs
    assert all(layer.onnx_nodes and layer.tactic_name is None and layer.time_ms is None for layer in stubs)


def test_a_workspace_of_one_byte():
    assert build(SQUEEZENET, "--workspace=1").error.code == "workspace-too-small"


def test_each_profile_has_its_layers(model):
    run = build(model("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"), *BATCHES, "--profiles=2")
    profiles = [layer.profile for layer in run.layers]
    assert profiles.count(0) == profiles.count(1) == len(profiles) / 2 > 0


def test_a_bare_false_becomes_the_operator_and_node(model):
    run = build(model('(int32[3] x) => (int32[3] y) { y = BitShift<direction="LEFT">(x, x) }'))
    assert run.error.message == "Operator BitShift, node make_y, is not supported by this builder."


def test_an_input_of_an_unsupported_type_is_named(model):
    problem = build(model("(int16[3] counts) => (int16[3] y) { y = Identity(counts) }")).error
    assert (problem.code, problem.evidence[0].subject) == ("unsupported-type", "counts")


@pytest.mark.parametrize(
    ("graph", "flags", "code", "quoted"),
    [
        (
            "(float[N,4] x) => (float[1,4] y) <int64[2] to = {1, 4}> { y = Reshape(x, to) }",
            BATCHES,
            "profile-shape-invalid",
            "make_y",
        ),
        (
            """(float[16,16] x) => (float[16,16] y) <float s = {1.0}> {
                q = QuantizeLinear<output_dtype=17>(x, s) d = DequantizeLinear(q, s) y = MatMul(d, d) }""",
            [],
            "excluded-targets",
            "sm80",
        ),
        (
            """(float16[1,2,16] x) => (float16[1,2,16] y) <float16 two = {16384}, float16 tiny = {1024}> {
                mean = ReduceMean<axes=[-1]>(x) off = Sub(x, mean) square = Pow(off, two)
                spread = ReduceMean<axes=[-1]>(square) safe = Add(spread, tiny) root = Sqrt(safe)
                y = Div(off, root) }""",
            [],
            "fp16-layernorm",
            "layernorm",
        ),
    ],
    ids=["reshape", "fp8", "layernorm"],
)
def test_the_builders_warnings_become_findings(model, graph, flags, code, quoted):
    (finding,) = build(model(graph, opset=13 if "Pow" in graph else 21), *flags).findings
    assert finding.code == code
    assert quoted in finding.message


SHARED_FAILURES = {
    "concat_int32_int64": "type-mismatch",
    "dynamic_no_profile": "missing-profile",
    "dynamic_quantized": "unsupported-op",
    "external_data_missing": "external-data",
    "external_data_short": "external-data",
    "if_dynamic_squeeze": "shape-error",
    "ort_fused_conv": "plugin-not-found",
    "plugin_nms_missing": "plugin-not-found",
    "profile_on_static_batch": "profile-mismatch",
    "reduce_axes_computed": "non-constant-input",
    "reshape_fixed_batch": "shape-error",
    "resize_antialias": "unsupported-attribute",
    "sequence_ops": "unsupported-op",
    "shape_tensor_no_values": "missing-profile",
    "standard_nms": "unsupported-op",
    "topk_too_large": "operator-limit",
    "uint8_transpose_before_cast": "unsupported-type",
}


@pytest.mark.skipif(not SHARED_MODELS.is_dir(), reason="../shared is not here")
@pytest.mark.parametrize(("name", "code"), SHARED_FAILURES.items())
def test_faulty_models_get_their_first_cause(name, code):
    case = next(case for case in json.loads((SHARED_MODELS / "cases.json").read_text()) if case["name"] == name)
    problem = build(SHARED_MODELS / case["file"], *case["trtexec"].split()).error
    assert problem.code == code
    assert [word for word in case["must_mention"] if word.lower() not in problem.message.lower()] == []
    assert "cudaError" not in problem.message
