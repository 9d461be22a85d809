"""Has the graph prepared, where a build needs that."""

import tempfile
from pathlib import Path

from engine_service.graph.contracts import Preparation, PrepareRequest
from engine_service.graph.tasks import run_task
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target
from workers.workbench import Workbench


def needs_preparation(options: BuildOptions, target: Target) -> bool:
    types_asked = any(entry.type for entry in (*options.input_formats, *options.output_formats))
    rewrites = target.is_strongly_typed(options) and (types_asked or options.layer_precisions)
    edits = options.cut_inputs or options.cut_outputs or options.fixed_shapes
    return bool(rewrites or edits or options.reduced_precisions or (options.samples and options.check_accuracy))


def prepare(bench: Workbench, model_path: Path, *, repair: bool, export_batches: bool) -> Preparation:
    bench.lease.show_phase("Preparing the graph")
    request = PrepareRequest(
        model_path=model_path,
        output_dir=Path(tempfile.mkdtemp(dir=bench.children.scratch_dir)),
        options=bench.client.assignment.options,
        target=bench.installation.target,
        repair=repair,
        samples_path=bench.input_paths.get("samples"),
        export_batches=export_batches,
    )
    return run_task(request, Preparation, bench.children)
