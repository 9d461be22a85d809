"""Finds the newest engine of a name that a machine can load."""

from engine_service.errors import Evidence, ServiceError
from engine_service.options.compatibility import Machine, cautions, mismatches
from engine_service.options.targets import Target
from engine_service.usecases.builds.read import list_builds
from engine_service.usecases.core.rows import find_target
from engine_service.usecases.core.service import Service
from engine_service.usecases.delivery.read import get_manifest
from engine_service.wire.builds import Build
from engine_service.wire.delivery import Match
from engine_service.wire.requests import BuildFilter

_MOST_REASONS = 10


def find_engine(service: Service, name: str, labels: list[str], machine: Machine, target_id: str | None) -> Match:
    """Finds the newest engine of that name that the machine loads. `machine` overrules what the target says."""
    if target_id:
        with service.database.read() as session:
            target = Target.model_validate(find_target(session, target_id).spec)
        machine = Machine.like(target).model_copy(update=machine.model_dump(exclude_defaults=True))
    if not (machine.builder and machine.version):
        raise ServiceError("invalid-request", "The runtime is not known.", "Give a target, or builder and version.")
    wanted, cursor, seen = BuildFilter(state="succeeded", name=name, label=labels), None, set()
    rejected: list[Evidence] = []
    while True:
        page = list_builds(service, wanted, cursor, 50)
        for build in page.items:
            if build.engine and build.engine.sha256 not in seen:
                seen.add(build.engine.sha256)
                found = _match(service, build, machine)
                if isinstance(found, Match):
                    return found
                rejected.append(found)
        if not (cursor := page.next):
            raise _no_match(name, labels, rejected)


def _match(service: Service, build: Build, machine: Machine) -> Match | Evidence:
    manifest = get_manifest(service, build.id)
    reasons = mismatches(machine, manifest.target, manifest.options, manifest.compute_capabilities)
    if manifest.timing_only:
        reasons.append("it is a timing-only engine, whose outputs are meaningless")
    if reasons:
        return Evidence("; ".join(reasons), subject=build.id)
    misses = [f"Its accuracy check {check.summary}." for check in build.missed_checks]
    return Match(
        manifest=manifest,
        requested_at=build.created_at,
        cautions=cautions(machine, manifest.target, manifest.options) + misses,
    )


def _no_match(name: str, labels: list[str], rejected: list[Evidence]) -> ServiceError:
    asked = name + (f" with {', '.join(labels)}" if labels else "")
    if not rejected:
        return ServiceError(
            "not-found", f"There is no engine called {asked}.", "Check the name and labels.", status=404
        )
    return ServiceError(
        "no-compatible-engine",
        f"No engine called {asked} loads on this machine. The newest, {rejected[0].subject}: {rejected[0].text}.",
        "Build one for this machine's target; `engine-service rebuild` does so for all of a model's engines.",
        rejected[:_MOST_REASONS],
        status=404,
    )
