"""Records the workers, and the targets that they announce."""

from sqlalchemy.orm import Session

from engine_service.errors import ServiceError
from engine_service.options.targets import Target
from engine_service.store.database import now, upsert
from engine_service.store.tables import TargetRow, WorkerRow
from engine_service.usecases.core.rows import find_target
from engine_service.usecases.core.service import Service
from engine_service.usecases.fleet.read import online_workers_by_target
from engine_service.wire.work import Announcement, Welcome

_LAST_SEEN_RESOLUTION_S = 5


def announce_worker(service: Service, worker_id: str, announcement: Announcement) -> Welcome:
    """Records a worker as online with its targets. With none, it is the worker's goodbye."""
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
    """Stores the target, without locking its shared row merely to move the time by a moment."""
    spec, row = target.model_dump(mode="json"), session.get(TargetRow, target.id)
    if row is None or row.retired or row.spec != spec or at - row.last_seen_at > _LAST_SEEN_RESOLUTION_S:
        known = {"spec": spec, "last_seen_at": at, "retired": False}
        insert_target = upsert(session, TargetRow).values(id=target.id, **known)
        session.execute(insert_target.on_conflict_do_update(index_elements=["id"], set_=known))


def retire_target(service: Service, target_id: str) -> None:
    """Keeps new builds from an offline target until a worker announces it again. Its history stays."""
    with service.database.write() as session:
        target = find_target(session, target_id)
        if online_workers_by_target(service, session)[target_id]:
            raise ServiceError("in-use", "A worker still offers this target.", "Stop that worker first.", status=409)
        target.retired = True
