"""Commands that show targets and workers."""

import click

from engine_service.cli.connection import Connection, connected
from engine_service.cli.output import print_listing


@click.command("targets")
@connected
def targets(connection: Connection, as_json: bool) -> None:
    """List what engines can be built for."""
    with connection.open() as client:
        items = client.targets()
    print_listing(
        {"items": items},
        ["ID", "PRECISIONS", "DLA CORES", "WORKERS", "QUEUED", "RUNNING"],
        (
            [t.id, " ".join(t.target.precisions), t.target.dla_cores, t.online_workers, t.queued, t.running]
            for t in items
        ),
        as_json=as_json,
    )


@click.command("workers")
@connected
def workers(connection: Connection, as_json: bool) -> None:
    """List the workers."""
    with connection.open() as client:
        items = client.workers()
    print_listing(
        {"items": items},
        ["NAME", "STATE", "TARGETS", "BUILDS"],
        ([w.name, "online" if w.online else "offline", " ".join(w.targets), " ".join(w.builds)] for w in items),
        as_json=as_json,
    )
