"""Commands that put an engine where it will run."""

from pathlib import Path

import click

from engine_service.cli.connection import Connection, connected
from engine_service.cli.output import print_json, print_result, say
from engine_service.cli.setting_flags import setting_flags
from engine_service.client import Client, ServiceError
from engine_service.options.compatibility import Machine
from engine_service.wire.delivery import Match
from workers.runtimes import find_machines
from workers.settings import WorkerSettings


@click.command("pull")
@click.argument("name")
@click.option("--label", "labels", multiple=True, metavar="KEY[=VALUE]")
@click.option("--target", help="A target's id, to stand for this machine.")
@click.option(
    "--compute-capability",
    type=lambda text: int(str(text).replace(".", "")),
    metavar="8.6",
    help="Overrules the GPU found.",
)
@click.option("-o", "--output", "--saveEngine", type=click.Path(path_type=Path), default=".", help="A file or folder.")
@setting_flags(WorkerSettings, only=["builder_pythons"])
@connected
def pull(
    connection: Connection,
    name: str,
    labels: tuple[str, ...],
    target: str | None,
    compute_capability: int | None,
    output: Path,
    builder_pythons: str,
    as_json: bool,
) -> None:
    """Download the newest engine of that name that this machine can load."""
    machines = (
        [Machine(compute_capability=compute_capability)]
        if target
        else find_machines(builder_pythons, compute_capability)
    )
    with connection.open() as client:
        match = _newest_match(client, name, labels, target, machines)
        path = client.download_engine(match.manifest.build, output)
    if as_json:
        print_json({"path": path, **match.model_dump(mode="json")})
        return
    say(f"Saved {path}: build {match.manifest.build}, {match.manifest.precision}.")
    say(f"It needs: {match.manifest.loads_with}")
    for caution in match.cautions:
        say(f"Caution: {caution}", err=True)


def _newest_match(
    client: Client, name: str, labels: tuple[str, ...], target: str | None, machines: list[Machine]
) -> Match:
    """Returns the newest engine for these machines, preferring TensorRT where both runtimes are installed."""
    refusals = []
    for builder in dict.fromkeys(machine.builder for machine in machines):
        matches = []
        for machine in (machine for machine in machines if machine.builder == builder):
            try:
                matches.append(client.find_engine(name, machine, target=target, labels=labels))
            except ServiceError as error:
                if error.problem.code != "no-compatible-engine":
                    raise
                refusals.append(error)
        if matches:
            return max(matches, key=lambda match: match.requested_at)
    refusals[0].problem.evidence += [item for other in refusals[1:] for item in other.problem.evidence]
    raise refusals[0]


@click.command("export")
@click.argument("build_id")
@click.option("--triton", "repository", type=click.Path(file_okay=False, path_type=Path), help="A model repository.")
@click.option("--model-version", default=1, type=click.IntRange(1), show_default=True, help="Triton's version folder.")
@click.option(
    "--bundle", type=click.Path(dir_okay=False, path_type=Path), help="A .tar of engine, manifest, log and layers."
)
@connected
def export(
    connection: Connection,
    build_id: str,
    repository: Path | None,
    model_version: int,
    bundle: Path | None,
    as_json: bool,
) -> None:
    """Export a build for Triton, or as a bundle."""
    if not (repository or bundle):
        raise click.UsageError("Give --triton FOLDER or --bundle FILE.")
    with connection.open() as client:
        paths = [client.export_triton(build_id, repository, model_version)] if repository else []
        paths += [client.export_bundle(build_id, bundle)] if bundle else []
    print_result({"paths": paths}, "\n".join(f"Saved {path}" for path in paths), as_json=as_json)
