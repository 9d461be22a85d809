"""The identity of an engine: everything that shapes it, and nothing else."""

import hashlib
import json

from engine_service.graph.contracts import REWRITE_VERSION
from engine_service.options.build_options import BuildOptions
from engine_service.options.targets import Target

_ORDERED_OPTIONS = ("layer_precisions", "layer_output_types", "layer_devices")


def cache_key(model_id: str, options: BuildOptions, target: Target) -> str:
    """Files enter by their hashes, in the options; plugins by theirs, in the target's id.

    Defaults are left out, so that adding an option keeps the keys of stored engines.
    """
    shaping = options.non_defaults()
    shaping.pop("shared_timing_cache", None)
    shaping.pop("timing_cache", None)  # matched apart, when the cache is looked up
    for name in shaping.keys() & _ORDERED_OPTIONS:
        if any("*" in pattern for pattern in shaping[name]):  # later entries win, which only matters if they overlap
            shaping[name] = list(shaping[name].items())
    identity = {"model": model_id, "options": shaping, "target": target.id, "rewrites": REWRITE_VERSION}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
