"""Each repair keeps the results under ONNX Runtime, and leaves only standard, valid ONNX."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

from engine_service.errors import ServiceError
from engine_service.graph.describe import tensor_info
from engine_service.graph.example import example_model
from engine_service.graph.repair.catalog import repair_steps
from engine_service.graph.repair.edits import apply_edits
from engine_service.options.build_options import validate_options
from tests import models

VECTORS = "float[2,3,4] x, float[2,3,4] s, float[4] g, float[4] b"
IMAGE = "float[1,2,5,5] x, float[2,2,3,3] w, float[2] b, float[1,2,3,3] z"
MS = "com.microsoft"

FUSED = [
    (IMAGE, f'y = {MS}.FusedConv <activation = "Relu"> (x, w, b, z)'),
    (IMAGE, f'y = {MS}.FusedConv <activation = "Clip", activation_params = [0.0, 0.6], pads = [1,1,1,1]> (x, w)'),
    (IMAGE, f'y = {MS}.FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, w, b)'),
    (
        "float[3,4] x, float[5,4] w, float[5] b",
        f'y = {MS}.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2, transB = 1> (x, w, b)',
    ),
    (VECTORS, f"y = {MS}.FusedMatMul <alpha = 0.5, transB = 1> (x, s)"),
    ("float[3,2,4] x, float[2,3,5] s", f"y = {MS}.FusedMatMul <transBatchA = 1, transA = 1> (x, s)"),
    (VECTORS, f"y = {MS}.Gelu (x)"),
    (VECTORS, f"y = {MS}.BiasGelu (x, b)"),
    (VECTORS, f"y = {MS}.FastGelu (x, b)"),
    (VECTORS, f"y = {MS}.QuickGelu <alpha = 1.5> (x)"),
    (VECTORS, f"n, m, v, t = {MS}.SkipLayerNormalization <epsilon = 0.01> (x, s, g, b, g)\n y = Add (n, t)"),
    (VECTORS, f"y = {MS}.SkipSimplifiedLayerNormalization <epsilon = 0.01> (x, s, g, b)"),
    (VECTORS, "y = SimplifiedLayerNormalization <axis = -1, epsilon = 0.01> (x, g)"),
    (
        "int32[2,3] i, int32[2,3] t, float[9,4] w, float[6,4] p, float[9,4] e, float[4] g, float[4] b",
        f"y, m = {MS}.EmbedLayerNormalization (i, t, w, p, e, g, b)",
    ),
]
SEQUENCES = [
    "q = SplitToSequence <axis = 1, keepdims = 0> (x)\n i = Constant <value_int = -1> ()\n y = SequenceAt (q, i)",
    "n = Constant <value_int = 3> ()\n q = SplitToSequence <axis = 2> (x, n)\n i = Constant <value_int = 1> ()\n"
    "y = SequenceAt (q, i)",
    "n = Constant <value_ints = [1, 2]> ()\n q = SplitToSequence <axis = 1> (x, n)\n e = SequenceErase (q)\n"
    "y = ConcatFromSequence <axis = 0> (e)",
    "q = SequenceConstruct (x, x)\n i = Constant <value_int = 1> ()\n r = SequenceInsert (q, s, i)\n"
    "y = ConcatFromSequence <axis = -1, new_axis = 1> (r)",
]
UINT8 = [
    "t = Transpose <perm = [1, 0]> (u)\n y = Cast <to = 1> (t)",
    "k = Constant <value = uint8 {200}> ()\n a = Add (u, k)\n m = Mul (a, u)\n d = Sub (u, m)\n y = Cast <to = 1> (d)",
    "k = Constant <value = uint8 {7}> ()\n d = Div (u, k)\n y = Cast <to = 1> (d)",
    "a = Abs (f)\n k = Constant <value_float = 40.0> ()\n"
    "m = Mul (a, k)\n c = Cast <to = 2> (m)\n y = Cast <to = 1> (c)",
]
# For x of N by 3 by 4, the axis is 3 - 1. Ignoring `start` would read N instead.
COMPUTED_AXIS = """h = Shape <start = 1> (x)\n z = Constant <value_ints = [0]> ()\n first = Gather (h, z)
    one = Constant <value_ints = [1]> ()\n axes = Sub (first, one)\n y = ReduceSum (x, axes)"""


def graph(inputs, body, opset=17):
    return models.from_text(f"g ({inputs}) => (float[] y) {{\n{body}\n}}", opset, f', "{MS}" : 1')


def outputs(model):
    random = np.random.default_rng(0)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {}
    for given in session.get_inputs():
        shape = [size if isinstance(size, int) else 2 for size in given.shape]
        dtype, top = {"tensor(uint8)": (np.uint8, 256), "tensor(int32)": (np.int32, 9)}.get(given.type, (None, None))
        feeds[given.name] = random.integers(0, top, shape, dtype) if dtype else random.normal(size=shape).astype("f")
    return session.run(None, feeds)


def assert_repaired(original, code):
    repaired = copy.deepcopy(original)
    assert [repair.code for repair in repair_steps(repaired)] == [code]
    np.testing.assert_allclose(outputs(repaired)[0], outputs(original)[0], rtol=1e-4, atol=1e-5)
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(repaired, strict_mode=True))
    assert not [node for node in repaired.graph.node if node.domain or "Sequence" in node.op_type]
    return repaired


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(("inputs", "body"), FUSED)
def test_fused_operators(inputs, body, opset):
    assert_repaired(graph(inputs, body, opset), "fused-operators-expanded")


@pytest.mark.parametrize("body", SEQUENCES)
def test_sequences(body):
    assert_repaired(graph(VECTORS, body), "sequences-replaced")


@pytest.mark.parametrize("body", UINT8)
def test_uint8(body):
    repaired = assert_repaired(graph("uint8[8,9] u, float[8,9] f", body), "uint8-widened")
    inner = onnx.shape_inference.infer_shapes(repaired).graph.value_info
    assert "UINT8" not in {tensor_info(value).type for value in inner}


def test_folding_heeds_the_start_of_a_shape_node():
    repaired = assert_repaired(graph("float[N,3,4] x", COMPUTED_AXIS), "constants-folded")
    assert [node.op_type for node in repaired.graph.node] == ["ReduceSum"]


@pytest.mark.parametrize(
    "model",
    [
        example_model(),
        graph("uint8[8,9] u", "y = Cast <to = 1> (u)"),
        graph("float[N,3,4] x", "h = Shape <end = 1> (x)\n y = ReduceSum (x, h)"),
        graph("float[2,3,4] x, int64 i", "q = SplitToSequence (x)\n y = SequenceAt (q, i)"),
        graph(VECTORS, f"n, y = {MS}.SkipLayerNormalization (x, s, g, b)"),
    ],
    ids=["healthy", "cast at the edge", "dynamic axis", "dynamic position", "mean is used"],
)
def test_what_needs_or_allows_no_repair_is_left_alone(model):
    before = model.SerializeToString()
    assert list(repair_steps(model)) == []
    assert model.SerializeToString() == before


def test_cutting_and_fixing():
    model = example_model("batch")
    options = validate_options({"cut_inputs": ["p1"], "cut_outputs": ["p2"], "fixed_shapes": {"images": "5x3x32x32"}})
    assert [edit.code for edit in apply_edits(model, options)] == ["model-cut", "shapes-fixed"]
    assert [node.name for node in model.graph.node] == ["conv2", "relu2", "pool2"]
    assert [(value.name, tensor_info(value).shape) for value in model.graph.input] == [("p1", [5, 16, 16, 16])]
    assert outputs(model)[0].shape == (5, 32, 1, 1)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cut_outputs": ["feature"]}, "Did you mean features"),
        ({"cut_outputs": ["pool2"]}, "a node, which makes p2"),
        ({"cut_inputs": ["p2"], "cut_outputs": ["p1"]}, "no output depends on it"),
        ({"fixed_shapes": {"images": "1x4x32x32"}}, "cannot become 1x4x32x32"),
        ({"fixed_shapes": {"image": "1x3x32x32"}}, "Did you mean images"),
    ],
)
def test_bad_edits_are_explained(options, said):
    with pytest.raises(ServiceError, match=said):
        apply_edits(example_model("batch"), validate_options(options))
