"""The `example` command."""

from pathlib import Path

import click

from engine_service.cli.output import json_option, print_json, say


@click.command()
@click.argument("path", type=click.Path(path_type=Path), default="example.onnx")
@json_option
def example(path: Path, as_json: bool) -> None:
    """Write a small ONNX model to try the service with."""
    from engine_service.graph.example import example_model

    with path.open("xb") as file:
        file.write(example_model().SerializeToString())
    if as_json:
        print_json({"path": path})
    else:
        say(f"Wrote {path}")
