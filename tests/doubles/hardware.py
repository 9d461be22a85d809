"""The machine that the doubles pretend to be, and what they saw."""

import json
import os
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Hardware:
    version: str = "10.3.0"
    gpu: str = "Orin"
    compute_capability: tuple = (8, 7)
    devices: int = 1
    dla_cores: int = 2
    log_path: str | None = None
    """A log to replay during each build."""
    ignored: tuple = ()
    """Setters that do nothing."""
    output_sign: int = 1
    fault: str | None = None
    """load-fails, run-crashes or cache-crashes."""
    gate_path: str | None = None
    """Builds wait until this file exists."""
    seen: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)
    contexts: int = 0

    def modules(self):
        from tests.doubles import pycuda, tensorrt

        return {
            "tensorrt": tensorrt.make_module(self),
            "pycuda": types.ModuleType("pycuda"),
            "pycuda.driver": pycuda.make_module(self),
        }


def python_with(folder, **hardware):
    """Writes a `python` in which the doubles are installed. Rewriting its settings changes the next child."""
    folder.mkdir(exist_ok=True)
    (folder / "hardware.json").write_text(json.dumps(hardware))
    if not (folder / "python").exists():
        (folder / "sitecustomize.py").write_text("from tests.doubles.hardware import install\ninstall(__file__)\n")
        search_path = os.pathsep.join([str(folder), str(Path(__file__).resolve().parents[2])])
        (folder / "python").write_text(f"#!/bin/sh\nPYTHONPATH='{search_path}' exec '{sys.executable}' \"$@\"\n")
        (folder / "python").chmod(0o755)
    return folder / "python"


def install(beside):
    sys.modules.update(Hardware(**json.loads(Path(beside).with_name("hardware.json").read_text())).modules())
