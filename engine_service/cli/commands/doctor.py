"""The `doctor` command."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from engine_service.cli.output import json_option, print_json, print_table, say
from engine_service.cli.setting_flags import read_settings, setting_flags
from engine_service.client import Client, ServiceError
from engine_service.options.sizes import format_size
from engine_service.options.targets import Target
from engine_service.processes.data_folder import DataFolder
from engine_service.settings import ENVIRONMENT_PREFIX, variable_name
from workers.discovery import Host, builder_pythons, discover
from workers.settings import WorkerSettings

_INSTALL_ADVICE = (
    'For TensorRT on x86-64, install the service with its extra: pip install ".[gpu]". On a Jetson, install pycuda for '
    "the system's Python and set ENGINE_SERVICE_BUILDER_PYTHONS=/usr/bin/python3."
)
# The example's weights are random, so INT8 keeps less of its accuracy than a trained network's would.
_SELF_TEST_MIN_COSINE = 0.98


@click.command("doctor")
@click.option("--self-test", is_flag=True, help="Build, load, run and compare a small model in each precision.")
@json_option
@setting_flags(WorkerSettings)
def doctor(self_test: bool, as_json: bool, **values: Any) -> int:
    """Say what this host can build, and what is missing. Exits 1 if it can build nothing or a self-test fails."""
    settings = read_settings(WorkerSettings, values)
    with tempfile.TemporaryDirectory() as folder:
        host = discover(settings, Path(folder))
        targets = list({found.target.id: found.target for found in host.installations}.values())
        results = list(_self_test(targets, settings, Path(folder))) if self_test and targets else []
    devices = list({found.device.pci_bus_id: found.device for found in host.installations if found.device}.values())
    if as_json:
        print_json({"devices": devices, "targets": targets, "missing": host.missing, "self_test": results})
    else:
        for device in devices:
            say(f"GPU {device.index}: {device.name}, {format_size(device.memory_bytes)}")
        _print_targets(targets, host)
        if results:
            print_table(["TARGET", "TEST", "RESULT", "DETAIL"], (list(result.values()) for result in results))
    return int(not targets or any(result["result"] == "failed" for result in results))


def _print_targets(targets: list[Target], host: Host) -> None:
    for target in targets:
        say(f"Can build: {target.title} ({target.id})")
        say(f"  precisions: {', '.join(target.precisions)}; DLA cores: {target.dla_cores}")
        if target.plugins:
            say(f"  plugins: {', '.join(target.plugins)}")
    for line in host.missing:
        say(f"Missing: {line}")
    if not any(target.builder == "tensorrt" for target in targets):
        say(_INSTALL_ADVICE)


def _self_test(targets: list[Target], settings: WorkerSettings, folder: Path) -> Iterator[dict[str, str]]:
    """Goes through a server of its own, so that it tries just what a real build would do."""
    from engine_service.graph.example import write_example_with_samples

    for name in [name for name in os.environ if name.startswith(ENVIRONMENT_PREFIX)]:
        del os.environ[name]  # so that it cannot reach a fleet's stores
    absolute = {
        "builder_pythons": os.pathsep.join(builder_pythons(settings.builder_pythons)),
        "plugin_dir": settings.plugin_dir and os.path.abspath(settings.plugin_dir),
    }
    os.environ.update(
        {variable_name(name): str(value) for name, value in (asdict(settings) | absolute).items() if value}
    )
    model_path, samples_path = write_example_with_samples(folder)
    with DataFolder(folder / "data").use_server() as url, Client(url) as client:
        common = {"samples": client.upload_file(samples_path).sha256, "min_cosine": _SELF_TEST_MIN_COSINE}
        for target in targets:
            for test, options in _cases(target):
                result, detail = _try(client, model_path, target, options | common)
                yield {"target": target.title, "test": test, "result": result, "detail": detail}


def _cases(target: Target) -> Iterator[tuple[str, dict[str, Any]]]:
    for precision in ("fp32", "tf32", "fp16", "bf16", "int8"):
        if precision in target.precisions:
            yield precision, {"precision": precision}
    for core in range(target.dla_cores):
        for precision in ("fp16", "int8"):
            yield f"{precision} on DLA {core}", {"precision": precision, "dla_core": core, "gpu_fallback": True}


def _try(client: Client, model_path: Path, target: Target, options: dict[str, Any]) -> tuple[str, str]:
    try:
        build = client.build(model_path, options, target=target.id)
    except ServiceError as error:  # such as BF16 on a GPU that lacks it
        return "skipped" if error.status == 422 else "failed", error.problem.message
    if build.error:
        return "failed", build.error.message
    check = client.manifest(build.id).engine_check
    if "dla_core" in options and not list(client.layers(build.id, device="DLA")):
        return "failed", "No layer was placed on DLA."
    if build.measurement and build.measurement.accuracy.status == "passed":
        return "passed", f"{build.measurement.median_ms:.3f} ms. {check}"
    had_device = build.measurement or any(finding.code == "engine-not-measured" for finding in build.findings)
    return "failed" if had_device else "built", check
