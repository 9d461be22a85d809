"""The `example` command."""

from pathlib import Path

import click

from engine_service.cli.output import json_option, print_json, say
from engine_service.errors import ServiceError


@click.command()
@click.argument("path", type=click.Path(path_type=Path), default="example.onnx")
@json_option
def example(path: Path, as_json: bool) -> None:
    """Write a small ONNX model to try the service with."""
    from engine_service.graph.example import example_model

    content = example_model().SerializeToString()
    if path.exists() and (path.stat().st_size != len(content) or path.read_bytes() != content):
        raise ServiceError("file-error", f"{path} exists, and is not the example.", "Give another path.")
    path.write_bytes(content)
    if as_json:
        print_json({"path": path})
    else:
        say(f"Wrote {path}")
