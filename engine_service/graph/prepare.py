"""The worker's step before the builder: edits, repairs, precision, and the checks on each."""

import tempfile
from pathlib import Path

from onnx import ModelProto

from engine_service.graph.accuracy.comparison import CONVERSION, check_conversion, check_finite
from engine_service.graph.accuracy.equivalence import Baseline
from engine_service.graph.accuracy.export import export_batches
from engine_service.graph.accuracy.feeds import Feeds
from engine_service.graph.accuracy.threshold import CHECK_IS_OFF, not_run
from engine_service.graph.contracts import DECOMPOSED_ATTENTION, Preparation, PrepareRequest
from engine_service.graph.model_files import WeightStore, copy_of
from engine_service.graph.precision.convert import advise_builder, convert, wants_rewrite
from engine_service.graph.preflight.context import Context
from engine_service.graph.repair.edits import apply_edits
from engine_service.graph.repair.lower import lower
from engine_service.options.reproduce import PREPARED_MODEL_FILENAME


def prepare(request: PrepareRequest) -> Preparation:
    request.output_dir.mkdir(parents=True, exist_ok=True)
    preparation = Preparation(model_path=None)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=request.output_dir) as scratch:
        store = WeightStore(Path(scratch))
        model = store.load(request.model_path)
        feeds = _edit(model, request, store, preparation)
        model, origins = store.without_weights(model), dict[str, str]()
        if request.repair:
            model, origins = _repair(model, request, feeds, store, preparation)
        if feeds.kind == "samples" and request.options.check_accuracy and (fatal := check_finite(model, feeds, store)):
            preparation.findings += fatal
            return preparation
        converted = _set_precision(model, request, feeds, store, origins, preparation)
        if request.export_batches:
            folder = request.output_dir / "batches"
            preparation.batches, preparation.no_reference_reason = export_batches(model, feeds, store, folder)
        if converted is not None or preparation.repairs:
            preparation.model_path = request.output_dir / PREPARED_MODEL_FILENAME
            store.save(model if converted is None else converted, preparation.model_path)
    return preparation


def _edit(model: ModelProto, request: PrepareRequest, store: WeightStore, preparation: Preparation) -> Feeds:
    """Returns the inputs for the edited model."""
    options = request.options
    if not (options.cut_inputs or options.cut_outputs or options.fixed_shapes):
        return Feeds(model, options, request.samples_path)
    original = store.without_weights(copy_of(model))
    edits = apply_edits(model, options)
    feeds = Feeds(model, options, request.samples_path)
    if edits:
        baseline = Baseline.before_edits(original, model, options, feeds, store)
        preparation.findings += baseline.check(model, edits, are_edits=True)
        preparation.repairs += edits
    return feeds


def _repair(
    model: ModelProto, request: PrepareRequest, feeds: Feeds, store: WeightStore, preparation: Preparation
) -> tuple[ModelProto, dict[str, str]]:
    """Returns the repaired model, and for each new node the name of the one that it stands for."""
    lowering = lower(Context(model, request.options, request.target), store, request.refused_operators)
    repaired = lowering.context.model
    if rewrites := [repair for repair in lowering.repairs if repair.code != DECOMPOSED_ATTENTION]:
        preparation.findings += Baseline.before_repairs(model, feeds, store).check(repaired, rewrites)
    preparation.repairs += lowering.repairs
    return repaired, lowering.origins


def _set_precision(
    model: ModelProto,
    request: PrepareRequest,
    feeds: Feeds,
    store: WeightStore,
    origins: dict[str, str],
    preparation: Preparation,
) -> ModelProto | None:
    """Returns the model to build, if it is not `model`."""
    options = request.options
    if not request.target.is_strongly_typed(options):
        if options.reduced_precisions:
            reason = "builder flags set the precision on this target, so there is no converted graph to compare."
            preparation.accuracy = not_run(CONVERSION, reason)
        if "fp16" not in options.precision:
            return None
        advice = advise_builder(model, options, feeds, store)
        preparation.findings += advice.findings
        preparation.fp32_nodes = advice.fp32_nodes
        return advice.model
    if not wants_rewrite(options):
        return None
    conversion = convert(model, options, feeds, store, origins)
    preparation.findings += conversion.findings
    if conversion.model is None:
        preparation.accuracy = not_run(CONVERSION, "nothing was converted.")
    elif options.timing_only:
        preparation.accuracy = not_run(CONVERSION, "the scales of a timing-only engine are invented.")
    elif not options.check_accuracy:
        preparation.accuracy = not_run(CONVERSION, CHECK_IS_OFF)
    else:
        preparation.accuracy, findings = check_conversion(model, conversion.model, options, feeds, store)
        preparation.findings += findings
    return conversion.model
