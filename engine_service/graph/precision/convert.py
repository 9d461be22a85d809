"""Decides each node's precision, rewrites the graph to match, and says what was done."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto, TensorProto

from engine_service.errors import Evidence, Finding, ServiceError
from engine_service.graph.accuracy.feeds import Feeds
from engine_service.graph.accuracy.runtime import CannotRun
from engine_service.graph.model_files import WeightStore, copy_of
from engine_service.graph.precision import opsets, reporting
from engine_service.graph.precision.activations import calibrate, measure_peaks
from engine_service.graph.precision.element_types import (
    BF16,
    FLOAT_NAMES,
    FLOAT_TYPES,
    FP16,
    FP32,
    TensorTypes,
    infer_types,
)
from engine_service.graph.precision.exact_values import exact_nodes
from engine_service.graph.precision.int8 import quantizable_nodes, quantize
from engine_service.graph.precision.interface import requested_types, set_interface_types
from engine_service.graph.precision.layer_rules import named_precisions
from engine_service.graph.precision.lowering import TYPE_BLIND_OPERATORS, retype_nodes, retyped_inputs
from engine_service.graph.precision.overflow import overflow_reasons
from engine_service.graph.queries import opset_of
from engine_service.graph.structure import name_nodes, normalise
from engine_service.graph.walk import all_nodes, nested_nodes
from engine_service.options.build_options import BuildOptions, matches

_QUANTIZED_TYPES = {
    "int8": (TensorProto.INT8, TensorProto.UINT8),
    "fp8": (TensorProto.FLOAT8E4M3FN,),
    "int4": (TensorProto.INT4, TensorProto.UINT4),
    "fp4": (TensorProto.FLOAT4E2M1,),
}
_INVENTED_LIMIT = 4.0


@dataclass
class Conversion:
    model: ModelProto | None = None
    """None if the model can be built as it is."""
    findings: list[Finding] = field(default_factory=list)
    fp32_nodes: list[str] = field(default_factory=list)


def wants_rewrite(options: BuildOptions) -> bool:
    asked = (options.reduced_precisions, options.layer_precisions, options.layer_output_types, requested_types(options))
    return any(asked)


def advise_builder(original: ModelProto, options: BuildOptions, feeds: Feeds, store: WeightStore) -> Conversion:
    """Finds the nodes that the FP16 flag must leave in FP32. The model changes only if one needs a name."""
    named = copy_of(original)
    new_names = name_nodes(named)
    model = copy_of(named)
    normalise(model)
    conversion = Conversion()
    reasons = _overflow(model, feeds, store, conversion.findings)
    reasons = {
        name: reason
        for name, reason in reasons.items()
        if not any(matches(pattern, name) for pattern in options.layer_precisions)
    }
    conversion.fp32_nodes = list(reasons)
    conversion.findings += reporting.kept_in_fp32(reasons)
    conversion.model = None if new_names.isdisjoint(reasons) else named
    return conversion


def convert(
    original: ModelProto, options: BuildOptions, feeds: Feeds, store: WeightStore, origins: Mapping[str, str]
) -> Conversion:
    """Returns a copy of the model with the types that a strongly typed build asks for.

    `origins` has, for each node that a repair added, the name of the one that it stands for.
    """
    if options.layer_output_types:
        raise ServiceError(
            "layer-precision-unsupported",
            "layer_output_types cannot be honoured in a strongly typed build.",
            "Use layer_precisions, which sets the type of a node's inputs and outputs.",
        )
    return _Converter(original, options, feeds, store).run(origins)


def _overflow(model: ModelProto, feeds: Feeds, store: WeightStore, findings: list[Finding]) -> dict[str, str]:
    types = infer_types(model)
    try:
        peaks = measure_peaks(model, types, feeds.batches(), store)
    except CannotRun as error:
        peaks = {}
        findings.append(reporting.activations_not_measured(str(error)))
    return overflow_reasons(model, types, peaks, store)


def _is_quantizer(node: NodeProto) -> bool:
    """Returns whether the node is a Q/DQ node, NVIDIA's forms such as TRT_FP8DequantizeLinear included."""
    return node.op_type.lower().endswith(("quantizelinear", "dynamicquantize"))


class _Converter:
    def __init__(self, original: ModelProto, options: BuildOptions, feeds: Feeds, store: WeightStore) -> None:
        self._options, self._feeds, self._store = options, feeds, store
        self._findings: list[Finding] = []
        self._rest = next((FLOAT_TYPES[name] for name in ("fp16", "bf16") if name in options.precision), FP32)
        self._came_quantized = any(map(_is_quantizer, all_nodes(original)))
        self._adds_int8 = "int8" in options.precision and not self._came_quantized
        model = copy_of(original)
        normalise(model)
        model = opsets.with_functions_inlined(model)
        normalise(model)
        name_nodes(model)
        self._model = opsets.with_opset(model, self._needed_opset(model))
        name_nodes(self._model)

    def run(self, origins: Mapping[str, str]) -> Conversion:
        model, options = self._model, self._options
        types = infer_types(model)
        self._check_quantized_types(types)
        if {"fp16", "bf16"} <= set(options.precision):
            self._findings.append(reporting.fp16_chosen())
        named = self._named_precisions(types, origins)
        overflowing = {}
        if self._rest == FP16 or "fp16" in named.values():
            overflowing = _overflow(model, self._feeds, self._store, self._findings)
        if options.precision_constraints == "prefer":
            named = {name: asked for name, asked in named.items() if asked != "fp16" or name not in overflowing}
        int8_nodes = self._quantize(named, overflowing) if self._adds_int8 else []
        interface_changes = set_interface_types(model, options)
        types = infer_types(model)
        plan = self._plan(types, named, overflowing)
        if self._rest == FP16 or options.precision_constraints == "prefer":
            self._findings += reporting.kept_in_fp32({n: why for n, why in overflowing.items() if n not in named})
        self._findings += reporting.forced_to_fp16({n: why for n, why in overflowing.items() if named.get(n) == "fp16"})
        self._findings += reporting.set_by_user(named)
        self._report(plan, int8_nodes, interface_changes, types)
        if plan:
            retype_nodes(model, plan, types, self._store)
        return Conversion(model if plan or int8_nodes or interface_changes else None, self._findings)

    def _needed_opset(self, model: ModelProto) -> int:
        asked = {self._rest, *(FLOAT_TYPES.get(name, FP32) for name in self._options.layer_precisions.values())}
        if BF16 in asked:
            return opsets.BF16_CONVOLUTION
        has_halves = FP16 in asked or any(tensor.data_type in (FP16, BF16) for tensor in model.graph.initializer)
        if has_halves and (self._adds_int8 or self._came_quantized):
            return opsets.HALF_SCALES
        return opsets.PER_CHANNEL_SCALES if self._adds_int8 or BF16 in requested_types(self._options) else 0

    def _check_quantized_types(self, types: TensorTypes) -> None:
        quantizers = [node for node in nested_nodes(self._model.graph.node) if _is_quantizer(node)]
        present = {types.get(name) for node in quantizers for name in (*node.input, *node.output)}
        found = [
            name
            for name, element_types in _QUANTIZED_TYPES.items()
            if present.intersection(element_types) or any(name.upper() in node.op_type for node in quantizers)
        ]
        for name in self._options.precision:
            if name in ("fp8", "int4", "fp4") and name not in found:
                raise ServiceError(
                    "model-not-quantized",
                    f"{name.upper()} needs a model that comes quantized so, but this one has no such Q/DQ nodes.",
                    "Quantize it first, for instance with NVIDIA's Model Optimizer, or ask for fp16, bf16 or int8.",
                )
        if quantizers:
            self._findings.append(reporting.came_quantized(found, "int8" in self._options.precision))

    def _named_precisions(self, types: TensorTypes, origins: Mapping[str, str]) -> dict[str, str]:
        quantizable = {node.name for node in quantizable_nodes(self._model)} if self._adds_int8 else set()
        opset = opset_of(self._model)

        def can_run_in(node: NodeProto, precision: str) -> bool:
            if precision not in FLOAT_TYPES:
                return precision == "int8" and node.name in quantizable
            floats = {types.get(name) for name in (*node.input, *node.output)} & FLOAT_NAMES.keys()
            if floats <= {FLOAT_TYPES[precision]} and (floats or precision == "fp32"):
                return True
            return node.op_type not in TYPE_BLIND_OPERATORS and bool(
                retyped_inputs(node, FLOAT_TYPES[precision], types, opset)
            )

        return named_precisions(self._model, self._options, origins, can_run_in)

    def _quantize(self, named: Mapping[str, str], overflowing: Mapping[str, str]) -> list[str]:
        # Among FP16 nodes, Q/DQ nodes are FP16 too, and would overflow where their reader would.
        types = {**dict.fromkeys(overflowing if self._rest == FP16 else (), "fp32"), **named}
        nodes = [node for node in quantizable_nodes(self._model) if types.get(node.name, "int8") == "int8"]
        chosen, inputs = [node.name for node in nodes], sorted({node.input[0] for node in nodes})
        if self._options.timing_only:
            self._findings.append(reporting.timing_only())
        if not nodes:
            return []
        if opset_of(self._model) < opsets.PER_CHANNEL_SCALES:
            raise ServiceError(
                "opset-too-old",
                f"INT8 needs opset 13, and ONNX's converter cannot raise this model from {opset_of(self._model)}.",
                "Export the model with opset 19 or later.",
            )
        limits = dict.fromkeys(inputs, _INVENTED_LIMIT) if self._options.timing_only else self._calibrate(inputs)
        quantize(self._model, set(chosen), limits, self._rest, self._store)
        return chosen

    def _calibrate(self, tensors: Sequence[str]) -> dict[str, float]:
        if self._feeds.kind != "samples":
            raise ServiceError(
                "int8-needs-calibration",
                "INT8 needs samples to calibrate on: the model has no Q/DQ nodes, and this build takes no cache.",
                "Give real inputs with --samples=FILE.npz, or ask for timing_only if only the speed matters.",
            )
        try:
            return calibrate(self._model, tensors, self._feeds.batches(), self._store)
        except CannotRun as error:
            raise ServiceError(
                "calibration-failed",
                f"INT8 calibration could not run the model on the samples: {error}",
                "Check the samples' values. If ONNX Runtime lacks an operator, submit a quantized model.",
            ) from error

    def _plan(self, types: TensorTypes, named: Mapping[str, str], overflowing: Mapping[str, str]) -> dict[str, int]:
        """Returns the nodes whose float type changes."""
        opset, exact = opset_of(self._model), exact_nodes(self._model)
        nodes = list(nested_nodes(self._model.graph.node))
        # TensorRT's compiler fails on casts in the body of a Scan.
        scanned = {inner.name for node in nodes if node.op_type == "Scan" for inner in nested_nodes([node])}
        plan, unable = {}, []
        for node in nodes:
            if node.op_type in TYPE_BLIND_OPERATORS:
                continue
            if named.get(node.name) in FLOAT_TYPES:
                wanted = FLOAT_TYPES[named[node.name]]
                if any(types[node.input[i]] != wanted for i in retyped_inputs(node, wanted, types, opset)):
                    plan[node.name] = wanted
            elif (
                self._rest != FP32 and node.name not in exact and not (self._rest == FP16 and node.name in overflowing)
            ):
                positions = [] if node.name in scanned else retyped_inputs(node, self._rest, types, opset)
                if any(types[node.input[index]] == FP32 for index in positions):
                    plan[node.name] = self._rest
                elif not positions and FP32 in map(types.get, node.input):
                    unable.append(node)
        self._findings += reporting.operators_left(unable, self._rest)
        return plan

    def _report(
        self, plan: Mapping[str, int], int8_nodes: Sequence[str], interface: list[Evidence], types: TensorTypes
    ) -> None:
        counts = Counter(FLOAT_NAMES[element_type] for element_type in plan.values())
        if int8_nodes:
            counts["int8"] = len(int8_nodes)
        if counts or interface:
            self._findings.append(reporting.converted(counts, interface))
        if self._adds_int8 and not int8_nodes:
            why = "its main graph has no Conv, Gemm or MatMul with constant weights that may be quantized"
            self._findings.append(reporting.not_converted("int8", why, "warning"))
        if self._rest != FP32 and self._rest not in plan.values():
            name = FLOAT_NAMES[self._rest]
            computed = {types.get(n) for node in all_nodes(self._model) if node.op_type != "Cast" for n in node.output}
            if self._rest in computed:
                self._findings.append(reporting.not_converted(name, f"it already computes in {name.upper()}", "info"))
            else:
                self._findings.append(reporting.not_converted(name, "it has no FP32 node that may change", "warning"))
