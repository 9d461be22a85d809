"""Finds what a deployment machine can load engines with. It need have no builder and no pycuda."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from engine_service.errors import Evidence, ServiceError
from engine_service.options.compatibility import Machine
from workers.builder.tasks import ListDevices, ListRuntimes
from workers.discovery import Host, Prober, builder_pythons


def find_machines(pythons: str, compute_capability: int | None) -> list[Machine]:
    """Returns each runtime beside the first GPU, which is the one that a program gets unless it asks for another."""
    host, machines = Host(), []
    with tempfile.TemporaryDirectory() as folder:
        for python in builder_pythons(pythons):
            prober = Prober(python, [], Path(folder), host)
            devices = prober.find("GPUs", ListDevices()) or _gpus_from_nvidia_smi()
            gpu = {"compute_capability": compute_capability} if compute_capability else _first_gpu(devices)
            for runtime in prober.find("Runtimes", ListRuntimes()):
                machines.append(Machine(**runtime, **gpu))
    if not machines or not any(machine.compute_capability for machine in machines):
        lacking = "no GPU" if machines else "no TensorRT or TensorRT-RTX runtime for Python"
        raise ServiceError(
            "no-compatible-engine",
            f"This machine has {lacking}, so it is not known what it can load.",
            "Name a target with --target" + (", or the GPU with --compute-capability." if machines else "."),
            [Evidence(line) for line in host.missing],
        )
    return sorted(machines, key=lambda machine: machine.builder != "tensorrt")


def _first_gpu(devices: list[dict[str, Any]]) -> dict[str, Any]:
    first = devices[0] if devices else {}
    return {"gpu": first.get("name"), **{name: first.get(name) for name in ("compute_capability", "multiprocessors")}}


def _gpus_from_nvidia_smi() -> list[dict[str, Any]]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    done = subprocess.run(
        [program, "--query-gpu=name,compute_cap", "--format=csv,noheader"], capture_output=True, text=True
    )
    rows = [line.rpartition(", ") for line in done.stdout.splitlines()]
    return [
        {"name": name, "compute_capability": int(digits)}
        for name, _, cc in rows
        if (digits := cc.replace(".", "")).isdecimal()
    ]
