"""Accepts a build: from the cache, by joining identical work, or as new work."""

import secrets
from dataclasses import asdict

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from engine_service.builds import metrics
from engine_service.builds.cache_key import cache_key
from engine_service.builds.files import hold_file
from engine_service.builds.history import get_build
from engine_service.builds.models import find_model
from engine_service.builds.pins import read_pins
from engine_service.builds.plan import Plan
from engine_service.builds.preflight import cleared_plan
from engine_service.builds.records import find_build
from engine_service.builds.service import Service
from engine_service.builds.transitions import change_state, follow_requesters
from engine_service.errors import ServiceError
from engine_service.options.build_options import FILE_OPTIONS
from engine_service.settings import limit_exceeded
from engine_service.store.database import now
from engine_service.store.tables import BlobRow, BuildRow, JobFileRow, JobRow, LabelRow, ModelRow, TokenRow
from engine_service.wire.builds import Build
from engine_service.wire.names import ACTIVE_STATES
from engine_service.wire.requests import BuildRequest

_IN_FLIGHT = select(JobRow).filter_by(open_key=bindparam("open_key")).with_for_update()
_STORED = (
    select(JobRow)
    .filter_by(cache_key=bindparam("key"), state="succeeded")
    .where(~JobRow.files.any(JobFileRow.blob.has(BlobRow.damaged)))
    .order_by(JobRow.id.desc())
    .limit(1)
    .with_for_update()
)
# A user's timing cache shapes the engine, but changes with every build. The cache that a build wrote leads to that
# build's engine again, so it counts as the same.
_STORED_WITH_TIMING_CACHE = _STORED.where(JobRow.files.any(sha256=bindparam("timing_cache")))
_STORED_WITHOUT_TIMING_CACHE = _STORED.where(~JobRow.files.any(role="timing_cache"))


def submit_build(service: Service, request: BuildRequest, submitted_by: str | None = None) -> Build:
    settings = service.settings
    timeout_s = request.timeout_s or min(settings.default_timeout_s, settings.max_timeout_s)
    if timeout_s > settings.max_timeout_s:
        raise limit_exceeded("timeout_s", "max_timeout_s", settings.max_timeout_s, status=422)
    plan = cleared_plan(service, request)
    key = cache_key(plan.model.id, plan.options, plan.target)
    with service.transaction() as session:
        # The lock on the model keeps it from being removed, and makes identical requests take turns.
        model = session.get(ModelRow, plan.model.id, with_for_update={"key_share": True})
        (model or find_model(session, plan.model.id)).touched_at = now(session)
        existing = _reusable_job(session, key, plan.options.timing_cache) if request.cache else None
        if existing is None or existing.state != "succeeded":
            _require_room_in_queue(service, session, submitted_by)
        job = existing or _new_job(session, plan, key, joinable=request.cache)
        build = new_build(session, job, request.name or plan.model.name, request.labels)
        build.request = request.model_dump(mode="json", exclude_defaults=True)
        build.priority, build.timeout_s, build.submitted_by = request.priority, timeout_s, submitted_by
        build.findings = [asdict(finding) for finding in plan.findings]
        build.cached = job.state == "succeeded"
        build.shared = existing is not None and not build.cached
        detail = "from the cache" if build.cached else "joined identical work" if build.shared else "accepted"
        change_state(session, build, job.state, detail)
        if not build.cached:
            follow_requesters(session, job)
    metrics.requests.labels(plan.target.id, "cached" if build.cached else "shared" if build.shared else "new").inc()
    if not build.cached:
        service.dispatcher.nudge()
    return get_build(service, build.id)


def is_cached(service: Service, request: BuildRequest) -> bool:
    """Raises as submitting it would."""
    plan = cleared_plan(service, request)
    with service.database.write() as session:
        job = _reusable_job(session, cache_key(plan.model.id, plan.options, plan.target), plan.options.timing_cache)
        return request.cache and job is not None and job.state == "succeeded"


def _require_room_in_queue(service: Service, session: Session, submitted_by: str | None) -> None:
    if submitted_by:  # one token's submissions take turns, so that they cannot pass the limit together
        session.get(TokenRow, submitted_by, with_for_update=True)
    queued = select(func.count()).select_from(BuildRow).filter_by(state="queued", submitted_by=submitted_by)
    if (session.scalar(queued) or 0) >= service.settings.max_queued_builds:
        raise limit_exceeded(
            "Your queue of builds", "max_queued_builds", service.settings.max_queued_builds, status=429
        )


def retry_build(service: Service, build_id: str, submitted_by: str | None) -> Build:
    """Sends the request again, to the same target. The result is a new build, since each one ends only once."""
    with service.database.read() as session:
        build = find_build(session, build_id)
        if build.request is None:
            raise ServiceError("wrong-state", "An imported log has no model to build.", "Upload the model.", status=409)
        if build.state in ACTIVE_STATES:
            raise ServiceError("wrong-state", f"The build is {build.state}.", "Wait for it, or cancel it.", status=409)
        request = BuildRequest.model_validate(build.request | {"target": build.job.target_id})
    return submit_build(service, request, submitted_by)


def new_build(session: Session, job: JobRow, name: str, labels: dict[str, str]) -> BuildRow:
    build = BuildRow(
        id=secrets.token_hex(6),
        job=job,
        name=name,
        state=job.state,
        created_at=now(session),
        labels=[LabelRow(key=key, value=value) for key, value in labels.items()],
        events=[],
    )
    session.add(build)
    return build


def _open_key(key: str, timing_cache: str | None) -> str:
    return f"{key}+{timing_cache}" if timing_cache else key


def _reusable_job(session: Session, key: str, timing_cache: str | None) -> JobRow | None:
    # Work in flight is looked for first: if it ends meanwhile, the second query sees its result.
    in_flight = session.scalar(_IN_FLIGHT, {"open_key": _open_key(key, timing_cache)})
    stored = _STORED_WITH_TIMING_CACHE if timing_cache else _STORED_WITHOUT_TIMING_CACHE
    return session.scalar(stored, {"key": key, "timing_cache": timing_cache}) or in_flight


def _new_job(session: Session, plan: Plan, key: str, *, joinable: bool) -> JobRow:
    job = JobRow(
        state="queued",
        cache_key=key,
        open_key=_open_key(key, plan.options.timing_cache) if joinable else None,
        model_id=plan.model.id,
        target_id=plan.target.id,
        options=plan.options.non_defaults(),
        repairable=plan.repairable,
        pins=[pin.model_dump() for pin in read_pins(session, pinned)] if (pinned := plan.options.pin_tactics) else None,
        created_at=now(session),
        files=[
            JobFileRow(role=option, sha256=hold_file(session, sha256).sha256)
            for option in FILE_OPTIONS
            if (sha256 := getattr(plan.options, option))
        ],
    )
    session.add(job)
    return job
