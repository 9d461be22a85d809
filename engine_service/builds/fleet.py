"""The workers, and the targets that they announce."""

from collections import Counter

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from engine_service.builds.records import as_time, find_target
from engine_service.builds.service import Service
from engine_service.errors import ServiceError
from engine_service.options.targets import Target
from engine_service.store.database import now, upsert
from engine_service.store.tables import AttemptRow, BlobRow, BuildRow, JobRow, TargetRow, WorkerRow
from engine_service.wire.names import ACTIVE_STATES
from engine_service.wire.work import Announcement, TargetStatus, Welcome, Worker

_LAST_SEEN_RESOLUTION_S = 5


def announce_worker(service: Service, worker_id: str, announcement: Announcement) -> Welcome:
    """Workers repeat this, which is how they stay online. With no targets, it is a worker's goodbye."""
    with service.database.write() as session:
        at = now(session)
        for target in sorted(announcement.targets, key=lambda target: target.id):
            _record_target(session, target, at)
        target_ids = [target.id for target in announcement.targets]
        seen = {"name": announcement.name, "target_ids": target_ids, "last_seen_at": at}
        insert_worker = upsert(session, WorkerRow).values(id=worker_id, **seen)
        session.execute(insert_worker.on_conflict_do_update(index_elements=["id"], set_=seen))
    return Welcome(lease_s=service.settings.lease_s)


def _record_target(session: Session, target: Target, at: float) -> None:
    """All its workers share the row, so it is not locked merely to move the time by a moment."""
    spec, row = target.model_dump(mode="json"), session.get(TargetRow, target.id)
    if row is None or row.retired or row.spec != spec or at - row.last_seen_at > _LAST_SEEN_RESOLUTION_S:
        known = {"spec": spec, "last_seen_at": at, "retired": False}
        insert_target = upsert(session, TargetRow).values(id=target.id, **known)
        session.execute(insert_target.on_conflict_do_update(index_elements=["id"], set_=known))


def online_workers_by_target(service: Service, session: Session) -> Counter[str]:
    recent = select(WorkerRow.target_ids).where(WorkerRow.last_seen_at > now(session) - service.settings.lease_s)
    return Counter(target_id for target_ids in session.scalars(recent) for target_id in target_ids)


def known_targets(session: Session) -> list[Target]:
    specs = session.scalars(select(TargetRow.spec).filter_by(retired=False).order_by(TargetRow.id))
    return [Target.model_validate(spec) for spec in specs]


def list_targets(service: Service) -> list[TargetStatus]:
    with service.database.read() as session:
        online = online_workers_by_target(service, session)
        active = select(JobRow.target_id, JobRow.state, func.count()).where(JobRow.state.in_(ACTIVE_STATES))
        rows = session.execute(active.group_by(JobRow.target_id, JobRow.state))
        jobs = {(target_id, state): count for target_id, state, count in rows}
        caches = session.execute(select(TargetRow.id, BlobRow.size_bytes).join(TargetRow.timing_cache))
        cache_sizes_bytes = {cache.id: cache.size_bytes for cache in caches}
        return [
            TargetStatus(
                id=target.id,
                target=target,
                online_workers=online[target.id],
                timing_cache_bytes=cache_sizes_bytes.get(target.id),
                queued=jobs.get((target.id, "queued"), 0),
                running=jobs.get((target.id, "running"), 0),
            )
            for target in known_targets(session)
        ]


def retire_target(service: Service, target_id: str) -> None:
    """New builds no longer consider it, until a worker announces it again. Its history stays."""
    with service.database.write() as session:
        target = find_target(session, target_id)
        if online_workers_by_target(service, session)[target_id]:
            raise ServiceError("in-use", "A worker still offers this target.", "Stop that worker first.", status=409)
        target.retired = True


def list_workers(service: Service) -> list[Worker]:
    with service.database.read() as session:
        online_since = now(session) - service.settings.lease_s
        running = session.execute(
            select(AttemptRow.worker_id, BuildRow.id)
            .join(JobRow, JobRow.attempt_id == AttemptRow.id)
            .join(BuildRow, BuildRow.job_id == JobRow.id)
            .where(BuildRow.state == "running")
        ).all()
        return [
            Worker(
                id=worker.id,
                name=worker.name,
                targets=worker.target_ids,
                online=bool(worker.target_ids) and worker.last_seen_at > online_since,
                last_seen_at=as_time(worker.last_seen_at),
                builds=[build_id for worker_id, build_id in running if worker_id == worker.id],
            )
            for worker in session.scalars(select(WorkerRow).order_by(WorkerRow.name))
        ]
