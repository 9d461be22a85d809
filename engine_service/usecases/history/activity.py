"""How much was built, period by period."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import case, func, select

from engine_service.store.tables import BuildRow, JobRow
from engine_service.usecases.core.rows import as_time
from engine_service.usecases.core.service import Service


@dataclass
class Period:
    start: datetime
    builds: int = 0
    failures: int = 0
    cache_hits: int = 0
    build_time_s: float = 0
    saved_time_s: float = 0


def recent_activity(service: Service, now_s: float, period_s: int, count: int) -> list[Period]:
    """Returns the periods up to the one that holds `now_s`, oldest first. Imported logs do not count."""
    start_s = (now_s // period_s - count + 1) * period_s
    time_s = func.coalesce(JobRow.build_time_s, 0)
    is_own_work = ~BuildRow.cached & ~BuildRow.shared
    builds = (
        select(
            func.floor((BuildRow.created_at - start_s) / period_s).label("period"),
            case((BuildRow.state == "failed", 1), else_=0).label("failed"),
            case((BuildRow.cached, 1), else_=0).label("cached"),
            case((is_own_work, time_s), else_=0).label("spent_s"),
            case((BuildRow.cached, time_s), else_=0).label("saved_s"),
        )
        .join(BuildRow.job)
        .where(BuildRow.created_at >= start_s, BuildRow.created_at < start_s + count * period_s)
        .where(JobRow.model_id.is_not(None))
        .subquery()
    )
    sums = (func.sum(builds.c[name]) for name in ("failed", "cached", "spent_s", "saved_s"))
    with service.database.read() as session:
        rows = session.execute(select(builds.c.period, func.count(), *sums).group_by(builds.c.period)).all()
    figures = {int(index): rest for index, *rest in rows}
    return [Period(as_time(start_s + index * period_s), *figures.get(index, ())) for index in range(count)]
