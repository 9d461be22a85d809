"""Finds sweeps, and presents them."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from engine_service.store.tables import BuildRow, SweepRow
from engine_service.usecases.builds.read import build_views, loaded_builds
from engine_service.usecases.core.rows import as_time, not_found, read_cursor
from engine_service.usecases.core.service import Service
from engine_service.usecases.sweeps.ranking import rank
from engine_service.wire.common import Page
from engine_service.wire.sweeps import Sweep, SweepCell, SweepSummary


def find_sweep(session: Session, sweep_id: str) -> SweepRow:
    sweep = session.scalar(select(SweepRow).filter_by(id=sweep_id))
    if sweep is None:
        raise not_found("sweep", sweep_id, "`engine-service sweeps list` shows them.")
    return sweep


def get_sweep(service: Service, sweep_id: str) -> Sweep:
    with service.database.read() as session:
        sweep = find_sweep(session, sweep_id)
        rows = session.scalars(loaded_builds().where(BuildRow.id.in_([cell["build"] for cell in sweep.cells]))).all()
        builds = {build.id: build for build in build_views(service, session, rows)}
    cells = [
        SweepCell(values=cell["values"], error=cell["error"], build=builds.get(cell["build"])) for cell in sweep.cells
    ]
    for cell in cells:
        cell.cached = bool(cell.build and cell.build.cached)
    ended = all(build.has_ended for build in builds.values())
    return Sweep(
        id=sweep.id,
        name=sweep.name,
        created_at=as_time(sweep.created_at),
        ended=ended,
        ranked_by=rank(cells),
        items=cells,
    )


def list_sweeps(service: Service, cursor: str | None, limit: int) -> Page[SweepSummary]:
    query = select(SweepRow).where(SweepRow.serial < read_cursor(cursor)) if cursor else select(SweepRow)
    with service.database.read() as session:
        rows = session.scalars(query.order_by(SweepRow.serial.desc()).limit(limit + 1)).all()
    items = [
        SweepSummary(id=r.id, name=r.name, created_at=as_time(r.created_at), size=len(r.cells)) for r in rows[:limit]
    ]
    return Page(items=items, next=str(rows[limit - 1].serial) if rows[limit:] else None)
