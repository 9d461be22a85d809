"""The `explain` command."""

from typing import IO

import click

from engine_service.cli.output import json_option, print_result
from engine_service.files import pieces_of
from engine_service.findings.explain import explain as explain_log
from engine_service.findings.render import render_report


@click.command("explain")
@click.argument("file", type=click.File("rb"))
@json_option
def explain(file: IO[bytes], as_json: bool) -> None:
    """Explain a TensorRT log, inspector JSON or profile JSON, with no server. FILE may be gzipped, or - for stdin."""
    report = explain_log(pieces_of(file))
    print_result(report, render_report(report), as_json=as_json)
