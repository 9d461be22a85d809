"""Applies options to a builder configuration, and reads each one back."""

from __future__ import annotations

from typing import Any

from . import dialect as names
from .dialect import Dialect
from .failure import read_back


def set_flag(dialect: Dialect, config: Any, flag_name: str, option: str, is_set: bool = True) -> None:
    flag = dialect.member("BuilderFlag", flag_name)
    (config.set_flag if is_set else config.clear_flag)(flag)
    read_back(option, config.get_flag(flag), is_set)


def set_attribute(owner: Any, attribute: str, value: object, option: str) -> None:
    setattr(owner, attribute, value)
    read_back(option, getattr(owner, attribute), value)


def configure(dialect: Dialect, config: Any, options: dict[str, Any]) -> None:
    """Applies the options, which hold those that differ from their defaults and the profiling verbosity."""
    if "fp32" in options.get("precision", ()):
        set_flag(dialect, config, "TF32", "precision", is_set=False)
    for option, (flag, setting_value) in names.FLAGS.items():
        if options.get(option) == setting_value:
            set_flag(dialect, config, flag, option)
    for option in names.NUMBERS.keys() & options:
        set_attribute(config, names.NUMBERS[option], options[option], option)
    for option in names.CHOICES.keys() & options:
        attribute, enum = names.CHOICES[option]
        set_attribute(config, attribute, dialect.member(enum, options[option].upper()), option)
    for option in names.POOLS.keys() & options:
        pool = dialect.member("MemoryPoolType", names.POOLS[option])
        config.set_memory_pool_limit(pool, options[option])
        read_back(option, config.get_memory_pool_limit(pool), options[option])
    if "tiling_level" in options:
        level = dialect.member("TilingOptimizationLevel", names.TILING_LEVELS[options["tiling_level"]])
        set_attribute(config, "tiling_optimization_level", level, "tiling_level")
    _set_tactic_sources(dialect, config, options.get("tactic_sources", {}))
    _set_preview_features(dialect, config, options.get("preview_features", {}))
    _set_compute_capabilities(dialect, config, options.get("compute_capabilities", []))


def _set_tactic_sources(dialect: Dialect, config: Any, changes: dict[str, bool]) -> None:
    if not changes:
        return
    mask = config.get_tactic_sources()
    for source, is_on in changes.items():
        bit = 1 << int(dialect.member("TacticSource", source))
        mask = mask | bit if is_on else mask & ~bit
    config.set_tactic_sources(mask)
    read_back("tactic_sources", config.get_tactic_sources(), mask)


def _set_preview_features(dialect: Dialect, config: Any, changes: dict[str, bool]) -> None:
    for name, is_on in changes.items():
        feature = dialect.member("PreviewFeature", dialect.preview_features()[name])
        config.set_preview_feature(feature, is_on)
        read_back(f"the preview feature {name}", config.get_preview_feature(feature), is_on)


def _set_compute_capabilities(dialect: Dialect, config: Any, capabilities: list[int]) -> None:
    if capabilities:
        set_attribute(config, "num_compute_capabilities", len(capabilities), "compute_capabilities")
    for index, number in enumerate(capabilities):
        capability = dialect.member("ComputeCapability", f"SM{number}")
        config.set_compute_capability(capability, index)
        read_back("compute_capabilities", config.get_compute_capability(index), capability)
