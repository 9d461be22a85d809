"""How long a build may take."""

from statistics import median

from sqlalchemy import and_, func, or_, select
from sqlalchemy.orm import Session

from engine_service.store.tables import JobRow

_BUILDS_CONSULTED = 5


def queue_position(session: Session, job: JobRow) -> int:
    """1 is next, among the work for the same target."""
    is_ahead = or_(JobRow.priority > job.priority, and_(JobRow.priority == job.priority, JobRow.id < job.id))
    ahead = select(func.count()).where(JobRow.state == "queued", JobRow.target_id == job.target_id, is_ahead)
    return (session.scalar(ahead) or 0) + 1


def estimated_build_time_s(session: Session, job: JobRow) -> float | None:
    earlier = select(JobRow.build_time_s).filter_by(model_id=job.model_id, target_id=job.target_id, state="succeeded")
    times_s = [
        time_s for time_s in session.scalars(earlier.order_by(JobRow.id.desc()).limit(_BUILDS_CONSULTED)) if time_s
    ]
    return median(times_s) if times_s else None
