"""The `build` command."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from engine_service.cli.connection import Connection, connected
from engine_service.cli.output import say
from engine_service.cli.summaries import print_build
from engine_service.client import Client
from engine_service.client.api import default_name
from engine_service.errors import ServiceError
from engine_service.options.command_line import split_command_line
from engine_service.options.trtexec import parse_flags
from engine_service.options.trtexec_flags import CLIENT_FILES, UPLOADED_FILES
from engine_service.wire.builds import Build, read_labels

TAKES_TRTEXEC_FLAGS = {"ignore_unknown_options": True}


@dataclass
class Request:
    """What the command line asks for, checked as far as it can be without a server."""

    model_path: Path
    flags: str
    options: dict[str, Any]
    files: dict[str, Path]

    @classmethod
    def read(cls, words: tuple[str, ...], pasted: str, options_file: Path | None) -> "Request":
        all_words = [*words, *split_command_line(pasted)]
        parsed = parse_flags(all_words)
        files = {flag: Path(path).expanduser() for flag, path in parsed.files.items()}
        arguments = [word for word in parsed.arguments if Path(word).stem != "trtexec"]
        if len(arguments) > 1 or not (arguments or "onnx" in files):
            found = f"found {', '.join(arguments)}" if arguments else "found none"
            hint = "Give the .onnx file first, and join each trtexec flag to its value with '=', as in --workspace=2G."
            raise ServiceError("invalid-request", f"Expected one model file, and {found}.", hint)
        for flag in files.keys() & {"saveEngine", "exportLayerInfo", "timingCacheFile"}:
            require_writable(files[flag])
        local_flags = tuple(f"--{flag}=" for flag in CLIENT_FILES)
        sent = [word for word in parsed.words if not word.startswith(local_flags)]
        model_path = Path(arguments[0]) if arguments else files["onnx"]
        model_path.open("rb").close()
        return cls(model_path, shlex.join(sent), _read_options_file(options_file), files)

    def upload(self, client: Client) -> dict[str, Any]:
        """Returns the fields of the request that name what was uploaded."""
        options = dict(self.options)
        for flag, option in UPLOADED_FILES.items():
            # trtexec creates a timing cache that does not exist yet.
            if flag in self.files and (flag != "timingCacheFile" or self.files[flag].exists()):
                options[option] = client.upload_file(self.files[flag]).sha256
        return {"model": client.upload_model(self.model_path), "options": options, "trtexec": self.flags}


def require_writable(path: Path) -> None:
    folder = path if path.is_dir() else path.parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ServiceError("file-error", f"{path} cannot be written.", f"Create {folder}, or choose another folder.")


def _read_options_file(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        options = json.loads(path.read_bytes())
        if not isinstance(options, dict):
            raise ValueError("its top level is no object")
    except ValueError as error:
        hint = 'Write it as {"precision": "fp16", "workspace": "2G"}.'
        raise ServiceError("invalid-options", f"{path} is not a JSON object of options: {error}.", hint) from error
    return options


@click.command(context_settings=TAKES_TRTEXEC_FLAGS)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [TRTEXEC_FLAGS]...")
@click.option("--trtexec", "pasted", default="", help="A whole trtexec command line, in quotes.")
@click.option("--options", "options_file", type=click.Path(path_type=Path), help="A JSON file of typed options.")
@click.option("--target", help="A target's id, or tensorrt or tensorrt-rtx.")
@click.option("--name", help="Default: the model file's name.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE")
@click.option("--priority", default=0, help="Higher goes first.")
@click.option("--timeout", "timeout_s", type=float, metavar="SECONDS")
@click.option("--no-cache", is_flag=True, help="Build even if the engine is already stored.")
@click.option("--no-preflight", is_flag=True, help="Build in spite of preflight's blockers.")
@click.option("--no-wait", is_flag=True, help="Return once the build is queued.")
@connected
def build(
    connection: Connection,
    words: tuple[str, ...],
    pasted: str,
    options_file: Path | None,
    labels: tuple[str, ...],
    no_cache: bool,
    no_preflight: bool,
    no_wait: bool,
    as_json: bool,
    **fields: Any,
) -> int:
    """Upload a model, wait for its engine, and save it with --saveEngine=FILE.

    Takes trtexec's flags, such as --fp16, --memPoolSize=workspace:2G and --minShapes, and these in the same style:
    --dim AXIS=MIN:OPT:MAX, --samples FILE, --min-cosine X, --keep-fp32 NODES, --timing-only, --cut-inputs TENSORS,
    --cut-outputs TENSORS, --fix-shapes NAME:SHAPE, --no-repair, --no-accuracy-check, --pin-tactics BUILD,
    --no-shared-timing-cache, --no-measure. Ctrl-C cancels the build.
    """
    request = Request.read(words, pasted, options_file)
    if no_wait and "saveEngine" in request.files:
        raise click.UsageError("--saveEngine needs the build's result, so it cannot be combined with --no-wait.")
    fields |= {"name": fields["name"] or default_name(request.model_path), "labels": read_labels(labels)}
    with connection.open() as client:
        result = client.submit(**request.upload(client), **fields, cache=not no_cache, preflight=not no_preflight)
        if not (no_wait or result.has_ended):
            result = wait_or_cancel(client, connection, result)
        saved = _save_results(client, result, request.files) if result.engine else []
    print_build(result, as_json=as_json)
    for path in saved:
        say(f"Saved {path}", err=as_json)
    return int(result.state in ("failed", "cancelled"))


def wait_or_cancel(client: Client, connection: Connection, queued: Build) -> Build:
    try:
        return client.wait(queued.id, on_update=connection.progress.build)
    except KeyboardInterrupt:
        return client.cancel(queued.id)
    finally:
        connection.progress.close()


def _save_results(client: Client, result: Build, files: dict[str, Path]) -> list[Path]:
    saved = []
    if "saveEngine" in files:
        saved.append(client.download_engine(result.id, files["saveEngine"]))
    if "timingCacheFile" in files and "timing-cache" in result.files:
        saved.append(client.download_file(result.id, "timing-cache", files["timingCacheFile"]))
    return saved
