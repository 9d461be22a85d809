"""The tactics of an earlier build: what to ask of the builder, and whether it followed."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from engine_service.errors import Evidence, Finding, ServiceError
from engine_service.store.tables import JobRow, LayerRow
from engine_service.usecases.core.rows import find_build
from engine_service.wire.work import Pin


def _tactics_of(session: Session, job_id: int) -> list[Pin]:
    columns = select(LayerRow.name, LayerRow.tactic_id, LayerRow.tactic_name, LayerRow.precision)
    rows = session.execute(columns.filter_by(job_id=job_id).order_by(LayerRow.position))
    return [Pin.model_validate(row, from_attributes=True) for row in rows if row.tactic_id or row.tactic_name]


def read_pins(session: Session, build_id: str) -> list[Pin]:
    build = find_build(session, build_id)
    pins = _tactics_of(session, build.job_id) if build.state == "succeeded" else []
    if not pins or (build.job.target and build.job.target.spec["builder"] != "tensorrt"):
        message = f"Build {build_id} has no tuned tactics to pin."
        raise ServiceError("invalid-options", message, "Name a succeeded TensorRT build, or an imported verbose log.")
    return pins


def _same_tactic(one: Pin, other: Pin) -> bool:
    if one.tactic_id and other.tactic_id:
        return one.tactic_id == other.tactic_id and (
            one.precision == other.precision or None in (one.precision, other.precision)
        )
    return one.tactic_name is not None and one.tactic_name == other.tactic_name


def _spelled(pin: Pin) -> str:
    return f"{pin.tactic_name or pin.tactic_id} ({pin.precision or 'precision not stated'})"


def pinning_finding(session: Session, job: JobRow) -> Finding:
    built: dict[str, list[Pin]] = {}
    for layer in _tactics_of(session, job.id):
        built.setdefault(layer.name, []).append(layer)
    pins, strays = [Pin.model_validate(pin) for pin in job.pins or []], []
    for pin in pins:
        if pin.name not in built:
            strays.append(Evidence(f"wanted {_spelled(pin)}, but the engine lists no such layer", pin.name))
        elif not any(_same_tactic(pin, layer) for layer in built[pin.name]):
            strays.append(Evidence(f"wanted {_spelled(pin)}, got {_spelled(built[pin.name][0])}", pin.name))
    if not strays:
        return Finding(
            "tactics-followed", "info", f"All {len(pins)} pinned layers kept their tactics.", "Nothing to do."
        )
    message = f"{len(strays)} of {len(pins)} pinned layers did not keep their tactics."
    hint = "Tactics carry over only for the same model, options, GPU and TensorRT version; fusions cannot be pinned."
    return Finding("tactics-not-followed", "warning", message, hint, strays)
