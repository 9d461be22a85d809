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
    """`options` holds those that differ from their defaults, and the profiling verbosity."""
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
