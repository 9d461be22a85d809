"""Finds out what this Python can build for."""

from __future__ import annotations

import platform
import sys
from typing import Any

from . import dialect as names
from .console import make_logger
from .dialect import Dialect


def probe(request: dict[str, Any]) -> dict[str, Any]:
    try:
        dialect = Dialect(request["builder"])
    except ImportError as error:
        return {"targets": [], "missing": str(error)}
    logger = make_logger(dialect.trt)
    dialect.trt.init_libnvinfer_plugins(logger, "")
    dialect.trt.Builder(logger)
    target = {
        "builder": request["builder"],
        "version": dialect.version,
        "platform": f"{sys.platform}-{platform.machine()}".lower(),
        "strongly_typed_only": dialect.strongly_typed_only,
        "precisions": ["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4", "fp4"],
        "option_values": {
            "tactic_sources": dialect.members("TacticSource"),
            "preview_features": list(dialect.preview_features()),
            "compute_capabilities": [name[2:] for name in dialect.members("ComputeCapability") if name[:2] == "SM"],
        },
        "plugin_operators": sorted({creator.name for creator in dialect.trt.get_plugin_registry().all_creators}),
        "options": sorted(_honoured_options(dialect)),
    }
    return {"targets": [target]}


def _honoured_options(dialect: Dialect) -> set[str]:
    options = {option for option, (flag, _) in names.FLAGS.items() if dialect.has("BuilderFlag", flag)}
    options |= {option for option, name in names.NUMBERS.items() if dialect.has("IBuilderConfig", name)}
    options |= {option for option, (name, _) in names.CHOICES.items() if dialect.has("IBuilderConfig", name)}
    options |= {option for option, pool in names.POOLS.items() if dialect.has("MemoryPoolType", pool)}
    options |= {"strongly_typed", "input_formats", "output_formats", "tactic_sources", "preview_features"}
    options |= {"compute_capabilities", "tiling_level", "layer_precisions", "precision_constraints"}
    return {option for option in options - names.RTX_LACKS if not names.is_dla_option(option)}
