"""The table of repairs: which operators each one matches, and the rules that write an equal graph for them.

A rule is tried only on a node that the target lacks. Preflight's checks say which those are, and so does the builder
when it refuses a model. The first rule that fits a node wins.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from engine_service.graph.repair.rewrite import Results, Rewrite
from engine_service.graph.repair.rules import (
    arithmetic,
    attention,
    constants,
    functions,
    fused,
    masks,
    quantized,
    sampling,
    sequences,
    uint8,
    windows,
)

Rule = Callable[[Rewrite], Results]
ANY_OPERATOR = "*"


@dataclass(frozen=True, eq=False)
class RepairKind:
    code: str
    summary: str
    """What was done, as the start of a sentence that ends with the nodes."""
    rules: list[tuple[Collection[str], Rule]]
    """Each with its operators, which start with their domain unless that is the standard one."""
    also_for: Collection[str] = ()
    """If the target lacks a node of one of these kinds, the rules are tried on all their operators, lacked or not."""
    wants_opset: int = 13
    since_tensorrt: tuple[int, ...] = ()


def _microsoft(*operators: str) -> list[str]:
    return [f"com.microsoft.{operator}" for operator in operators]


CATALOG = [
    RepairKind(
        "unused-dropped",
        "Dropped what nothing reads",
        [([ANY_OPERATOR], constants.unused_node), (["MaxPool", "LayerNormalization"], constants.unused_outputs)],
    ),
    RepairKind(
        "constants-folded",
        "Computed before the build what is constant",
        [
            ([ANY_OPERATOR], constants.constant_node),
            (constants.CONSTANT_INPUTS, constants.computed_inputs),
            (["Loop"], constants.omitted_loop_condition),
        ],
    ),
    RepairKind(
        "uint8-widened",
        "Moved the UINT8 casts to the model's edges, and passed the same values as FP32 inside",
        [(uint8.OPERATORS, uint8.widen)],
        also_for=uint8.OPERATORS,
    ),
    RepairKind(
        "fused-operators-expanded",
        "Wrote ONNX Runtime's fused operators with standard ones",
        [
            (_microsoft("FusedConv"), fused.fused_conv),
            (_microsoft("FusedGemm"), fused.fused_gemm),
            (_microsoft("FusedMatMul", "TransposeMatMul"), fused.fused_matmul),
            (_microsoft("Gelu", "BiasGelu"), fused.gelu),
            (_microsoft("FastGelu"), fused.fast_gelu),
            (_microsoft("QuickGelu"), fused.quick_gelu),
            (_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), fused.skip_layer_norm),
            (
                [*_microsoft("SimplifiedLayerNormalization"), "SimplifiedLayerNormalization"],
                fused.simplified_layer_norm,
            ),
            (_microsoft("EmbedLayerNormalization"), fused.embed_layer_norm),
            (_microsoft("Attention"), attention.attention),
            (_microsoft("MultiHeadAttention"), attention.multi_head_attention),
            (_microsoft("GroupQueryAttention"), attention.group_query_attention),
            (_microsoft("RotaryEmbedding"), attention.rotary_embedding),
        ],
    ),
    RepairKind(
        "quantization-rewritten",
        "Rewrote quantized operators with QuantizeLinear, DequantizeLinear and float biases",
        [
            (["DequantizeLinear"], quantized.int32_bias),
            (["QLinearConv", *_microsoft("QLinearConv")], quantized.qlinear_conv),
            (["QLinearMatMul", *_microsoft("QLinearAdd", "QLinearMul")], quantized.qlinear_binary),
            (_microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), quantized.qlinear_unary),
            (_microsoft("QLinearAveragePool", "QLinearGlobalAveragePool"), quantized.qlinear_unary),
            (_microsoft("QLinearConcat"), quantized.qlinear_concat),
            (_microsoft("QGemm"), quantized.qgemm),
        ],
    ),
    RepairKind(
        "weights-kept-4-bit",
        "Rewrote as DequantizeLinear and MatMul, with the weights still in 4 bits",
        [(_microsoft("MatMulNBits"), quantized.matmul_nbits_as_int4)],
        wants_opset=21,
        since_tensorrt=(10,),
    ),
    RepairKind(
        "weights-unpacked",
        "Unpacked into floats the weights that this builder cannot keep packed, which makes the engine larger",
        [(_microsoft("MatMulNBits"), quantized.matmul_nbits_as_floats)],
    ),
    RepairKind(
        "sequences-replaced",
        "Replaced sequences by plain tensors",
        [
            (["SequenceLength"], sequences.length),
            (["SequenceAt"], sequences.member_at),
            (["SequenceAt"], sequences.member_of_split),
            (["ConcatFromSequence"], sequences.concatenation),
            (["ConcatFromSequence"], sequences.filled_in_loop),
        ],
    ),
    RepairKind(
        "mask-assignment-replaced",
        "Replaced assignment through a mask by Where",
        [(["ScatterND"], masks.assignment)],
        also_for=["NonZero"],
    ),
    RepairKind(
        "operators-rewritten",
        "Wrote with other operators what the builder lacks",
        [
            (["MaxPool", "AveragePool", "LpPool"], windows.pooling),
            (["Col2Im"], windows.col2im),
            (["DeformConv"], windows.deform_conv),
            (["AffineGrid"], sampling.affine_grid),
            (["Resize"], sampling.upscaling_with_antialias),
            (["Resize"], sampling.resize),
            (["DFT"], arithmetic.fourier_transform),
            (["Expm1"], arithmetic.expm1),
            (["Log1p"], arithmetic.log1p),
            (["Mod"], arithmetic.floored_mod),
            (["ReduceMax", "ReduceMin"], arithmetic.any_or_all),
        ],
    ),
    RepairKind(
        "functions-expanded",
        "Wrote out by ONNX's own definition what the builder lacks",
        [(functions.OPERATORS, functions.definition)],
    ),
]
