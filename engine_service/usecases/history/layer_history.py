"""One layer's tactics over time."""

from sqlalchemy import select

from engine_service.errors import ServiceError
from engine_service.findings.difference import changed_settings
from engine_service.store.tables import JobRow, LayerRow
from engine_service.usecases.core.service import Service
from engine_service.usecases.history.comparison import build_settings
from engine_service.usecases.history.tactic_search import builds_by_job, job_conditions
from engine_service.usecases.logs.read import get_run
from engine_service.wire.tactics import LayerChoice, LayerHistory, TacticQuery

_LONGEST_HISTORY = 500


def read_layer_history(service: Service, query: TacticQuery) -> LayerHistory:
    """`layer` is a layer's whole name, or an ONNX node that its name mentions, which outlasts a change of fusion."""
    if not query.layer:
        raise ServiceError("invalid-request", "A history needs a layer.", "Give a layer's name, or an ONNX node's.")
    mentions = (
        select(LayerRow)
        .join(JobRow)
        .where(LayerRow.name.contains(query.layer, autoescape=True), *job_conditions(query, LayerRow.job_id))
    )
    with service.database.read() as session:
        by_job: dict[int, LayerRow] = {}
        for row in session.scalars(
            mentions.order_by(LayerRow.job_id.desc(), LayerRow.position).execution_options(yield_per=500)
        ):
            if row.name == query.layer or (
                query.layer in row.document["onnx_nodes"] and row.type not in ("Reformat", "NoOp")
            ):
                by_job.setdefault(row.job_id, row)
            if len(by_job) == _LONGEST_HISTORY:
                break
        builds = builds_by_job(service, session, set(by_job))
    items, previous = [], None
    for job_id, row in reversed(by_job.items()):
        build, tactic = (
            builds[job_id][0],
            (row.tactic_id, row.tactic_name if row.tactic_id is None else None, row.precision),
        )
        changed = previous is not None and tactic != previous[1]
        settings: list[dict[str, str]] = (
            [build_settings(each, get_run(service, each.id)) for each in (previous[0], build)]
            if previous and changed
            else [{}, {}]
        )
        figures = {
            name: row.document[name] for name in ("tactic_id", "tactic_name", "precision", "time_ms", "margin_percent")
        }
        origin = {"build": build.id, "name": build.name, "built_for": build.built_for, "created_at": build.created_at}
        items.append(
            LayerChoice(
                layer=row.name, changed=changed, what_else_changed=changed_settings(*settings), **origin | figures
            )
        )
        previous = build, tactic
    return LayerHistory(items=items, first_change=next((item.build for item in items if item.changed), None))
