"""What a build produced: its files, manifest and log."""

from dataclasses import dataclass

from engine_service.builds.history import build_views, get_build
from engine_service.builds.records import as_time, find_build, not_found
from engine_service.builds.service import Service
from engine_service.errors import ServiceError
from engine_service.options.compatibility import describe_requirements
from engine_service.store.tables import LogRow
from engine_service.wire.builds import Build, EngineFile
from engine_service.wire.common import StoredFile
from engine_service.wire.manifest import EngineFacts, Manifest
from engine_service.wire.names import ACTIVE_STATES


@dataclass(frozen=True)
class LogPlace:
    log_id: int | None
    """None until a worker has claimed the build."""
    original_sha256: str | None
    is_complete: bool


def _require_engine(build: Build) -> EngineFile:
    if build.engine is not None:
        return build.engine
    if build.imported:
        reason, hint = "it was imported from a log", "Build the model here to get an engine."
    else:
        reason = f"it is {build.state}"
        hint = "See its error, and retry it." if build.has_ended else "Wait for it with ?wait=SECONDS."
    raise ServiceError("no-engine", f"Build {build.id} has no engine: {reason}.", hint, status=409)


def get_engine(service: Service, build_id: str) -> EngineFile:
    return _require_engine(get_build(service, build_id))


def get_output(service: Service, build_id: str, role: str) -> StoredFile:
    files = get_build(service, build_id).files
    if role not in files:
        raise not_found("file", role, f"This build has: {', '.join(files) or 'no files beside its engine'}.")
    return files[role]


def get_manifest(service: Service, build_id: str) -> Manifest:
    with service.database.read() as session:
        row = find_build(session, build_id)
        build, job = build_views(service, session, [row])[0], row.job
        engine = _require_engine(build)
        assert build.options and build.target and build.model and job.report and job.run and job.finished_at
        facts = EngineFacts.model_validate(job.report["engine"])
        return Manifest(
            build=build.id,
            name=build.name,
            engine=engine,
            loads_with=describe_requirements(build.target, build.options, facts.compute_capabilities),
            target=build.target,
            compute_capabilities=facts.compute_capabilities,
            inputs=facts.inputs,
            outputs=facts.outputs,
            memory=job.run["memory"],
            precision=build.options.precision_label,
            timing_only=build.options.timing_only,
            engine_check=facts.check,
            model=build.model,
            options=build.options,
            trtexec=str(build.trtexec),
            repairs=build.repairs,
            accuracy=build.accuracy,
            measurement=build.measurement,
            built_at=as_time(job.finished_at),
        )


def find_log(service: Service, build_id: str, attempt_number: int | None = None) -> LogPlace:
    """The latest attempt's, unless one is named."""
    with service.database.read() as session:
        build = find_build(session, build_id)
        job, log_id = build.job, build.job.log_id
        if attempt_number is not None:
            if attempt_number > len(job.attempts):
                raise not_found("attempt", str(attempt_number), f"This build has had {len(job.attempts)}.")
            log_id = job.attempts[attempt_number - 1].log_id
        # A cancelled build's worker still sends its last lines.
        is_complete = job.state not in ACTIVE_STATES or (build.state not in ACTIVE_STATES and not job.cancel_requested)
        original_sha256 = session.get_one(LogRow, log_id).original_sha256 if log_id else None
        return LogPlace(log_id, original_sha256, is_complete or log_id != job.log_id)
