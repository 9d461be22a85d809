"""Stores and finds models."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import ColumnElement, bindparam, exists, select, update
from sqlalchemy.orm import Session, joinedload, undefer

from engine_service.builds.cache_key import set_cache_keys
from engine_service.builds.files import hold_file, upload_file
from engine_service.builds.inspection import inspect_model
from engine_service.builds.records import as_time, not_found, stored_file
from engine_service.builds.service import Service, release_blob
from engine_service.errors import ServiceError
from engine_service.files import file_sha256, read_pieces
from engine_service.graph.archives import is_archive
from engine_service.graph.contracts import Described, DescribeRequest, ModelDescription, Unpacked, UnpackRequest
from engine_service.graph.locations import safe_location
from engine_service.options.suggestions import did_you_mean
from engine_service.store.blobs import require_sha256
from engine_service.store.database import now, upsert
from engine_service.store.tables import Document, JobRow, ModelFileRow, ModelRow
from engine_service.wire.common import Page
from engine_service.wire.models import Model

_DEFAULT_NAME = "model"
_TOUCH_INTERVAL_S = 10
_MODEL_WITH_BLOBS = (
    select(ModelRow)
    .filter_by(id=bindparam("id"))
    .options(undefer(ModelRow.description), *map(joinedload, (ModelRow.onnx, ModelRow.outline, ModelRow.files)))
)


def upload_model(service: Service, path: Path, name: str | None, expected_sha256: str | None = None) -> Model:
    """Stores an .onnx file or an archive. It takes over the file's folder, which must be a scratch folder."""
    sha256 = file_sha256(path)
    require_sha256(sha256, expected_sha256)
    return _store_archive(service, path, name) if is_archive(path) else _store_onnx(service, path, sha256, name)


def _store_archive(service: Service, path: Path, name: str | None) -> Model:
    request = UnpackRequest(archive_path=path, output_dir=path.parent, max_bytes=service.settings.max_unpacked_bytes)
    unpacked = inspect_model(service, request, Unpacked)
    model = _store_onnx(service, unpacked.model_path, file_sha256(unpacked.model_path), name)
    present = [location for location in model.missing_files if location in unpacked.files]
    files = {location: upload_file(service, read_pieces(unpacked.files[location])).sha256 for location in present}
    return add_model_files(service, model.id, files, name or model.name)


def _store_onnx(service: Service, path: Path, sha256: str, name: str | None) -> Model:
    with contextlib.suppress(ServiceError):
        return rename_model(service, sha256, name)
    outline_path = path.with_name("outline")
    request = DescribeRequest(model_path=path, outline_path=outline_path)
    with ThreadPoolExecutor(1) as pool:
        describing = pool.submit(inspect_model, service, request, Described)
        with service.blobs.stage(read_pieces(path)) as onnx:
            content = describing.result().model_dump(mode="json")
            with service.blobs.stage(read_pieces(outline_path)) as outline, service.database.write() as session:
                onnx.adopt(session)
                outline.adopt(session)
                content |= {"onnx_sha256": onnx.sha256, "outline_sha256": outline.sha256}
                model = model_view(_insert(session, sha256, name or _DEFAULT_NAME, content))
    if service.local_models:
        service.local_models.adopt(sha256, path)
    return model


def _insert(session: Session, model_id: str, name: str, content: Document) -> ModelRow:
    """A model that is there already keeps its `graph_sha256`, from which its jobs' keys were made."""
    at = now(session)
    row = upsert(session, ModelRow).values(id=model_id, name=name, created_at=at, touched_at=at, **content)
    renewed = {name: row.excluded[name] for name in ("name", "touched_at", *content) if name != "graph_sha256"}
    session.execute(row.on_conflict_do_update(index_elements=["id"], set_=renewed))
    return session.get_one(ModelRow, model_id, populate_existing=True)


def rename_model(service: Service, model_id: str, name: str | None) -> Model:
    """Does what uploading the model again would: sets its name, if one is given, and restarts its grace period."""
    with service.database.write() as session:
        session.get(ModelRow, model_id, with_for_update={"key_share": True})
        model = find_model(session, model_id)
        model.name, model.touched_at = name or model.name, now(session)
        return model_view(model)


def add_model_files(service: Service, model_id: str, sha256_by_location: Mapping[str, str], name: str | None) -> Model:
    """Returns another model: content is identity, and the external data is part of the content."""
    with service.database.write() as session:
        base = find_model(session, model_id)
        wanted = [file["location"] for file in base.description["external_files"]]
        files = {file.location: file.sha256 for file in base.files}
        for given, sha256 in sha256_by_location.items():
            location = safe_location(given)
            if location not in wanted:
                raise ServiceError(
                    "unused-file",
                    f"The model has no external data at {location}.{did_you_mean(location, wanted)}",
                    f"Send only the files that it refers to: {', '.join(wanted[:20]) or 'there are none'}.",
                )
            files[location] = hold_file(session, sha256).sha256
        if not files:
            return model_view(base)
        whole_id = hashlib.sha256(json.dumps([base.onnx_sha256, sorted(files.items())]).encode()).hexdigest()
        content = {key: getattr(base, key) for key in ("description", "graph_sha256", "onnx_sha256", "outline_sha256")}
        model = _insert(session, whole_id, name or base.name, content)
        if not model.files:
            model.files = [ModelFileRow(location=location, sha256=sha256) for location, sha256 in files.items()]
            session.flush()
        return model_view(model)


def identify_older_models(service: Service) -> None:
    """Reads the models that an older release stored, so that their engines also serve later exports of them."""
    with service.database.read() as session:
        sha256s = session.scalars(select(ModelRow.onnx_sha256).distinct().filter_by(graph_sha256=None)).all()
    for sha256 in sha256s:
        with tempfile.TemporaryDirectory(dir=service.scratch_dir) as folder, contextlib.suppress(ServiceError):
            path = service.blobs.save_to(sha256, Path(folder, "model"))
            request = DescribeRequest(model_path=path, outline_path=path.with_name("outline"))
            graph_sha256 = inspect_model(service, request, Described).graph_sha256
            with service.database.write() as session:
                alike = select(ModelRow).filter_by(onnx_sha256=sha256).order_by(ModelRow.id)
                for model in session.scalars(alike.with_for_update(key_share=True)).all():
                    model.graph_sha256 = graph_sha256
                    set_cache_keys(session, model)


def find_model(session: Session, model_id: str) -> ModelRow:
    """A damaged model counts as absent, so that clients upload it again, which mends it."""
    model = session.scalars(_MODEL_WITH_BLOBS, {"id": model_id}).unique().one_or_none()
    if model is None or any(blob.damaged for blob in (model.onnx, model.outline, *(file.blob for file in model.files))):
        raise not_found("model", model_id, "Upload it with POST /api/v1/models, and use the id that it answers with.")
    return model


def get_model(service: Service, model_id: str) -> Model:
    """Also restarts its grace period, since a client that finds it here will skip the upload and build it."""
    with service.database.read() as session:
        row, at = find_model(session, model_id), now(session)
        model = model_view(row)
    if at - row.touched_at > _TOUCH_INTERVAL_S:
        with service.database.write() as session:
            session.execute(update(ModelRow).filter_by(id=model_id).values(touched_at=at))
    return model


def list_models(service: Service, cursor: str | None, limit: int) -> Page[Model]:
    query = select(ModelRow).where(ModelRow.id > (cursor or "")).order_by(ModelRow.id).limit(limit + 1)
    with service.database.read() as session:
        rows = session.scalars(query.options(undefer(ModelRow.description))).all()
        return Page(items=[model_view(row) for row in rows[:limit]], next=rows[limit - 1].id if rows[limit:] else None)


def delete_model(service: Service, model_id: str) -> None:
    with service.transaction() as session:
        model = session.get(ModelRow, model_id, with_for_update=True) or find_model(session, model_id)
        if _is_used(session, model):
            raise ServiceError("in-use", "Builds still refer to this model.", "Delete its builds first.", status=409)
        _remove(session, model)
    discard_copies_of_removed_models(service)


def discard_copies_of_removed_models(service: Service) -> None:
    """Frees the disk space that local workers hold for models that this or another replica has removed."""
    if service.local_models and (copied := service.local_models.model_ids()):
        with service.database.read() as session:
            stored = set(session.scalars(select(ModelRow.id).where(ModelRow.id.in_(copied))))
        service.local_models.discard(copied - stored)


def remove_unused_models(session: Session, *conditions: ColumnElement[bool]) -> None:
    """Uses are counted after the lock is had, since a submission holds it while it adds one."""
    for model in session.scalars(select(ModelRow).where(*conditions).with_for_update()).all():
        if not _is_used(session, model):
            _remove(session, model)


def _is_used(session: Session, model: ModelRow) -> bool:
    return bool(session.scalar(select(exists().where(JobRow.model_id == model.id))))


def _remove(session: Session, model: ModelRow) -> None:
    for sha256 in (model.onnx_sha256, model.outline_sha256, *(file.sha256 for file in model.files)):
        release_blob(session, sha256)
    session.delete(model)


def model_view(model: ModelRow) -> Model:
    description = ModelDescription.model_validate(model.description)
    files = {file.location: stored_file(file.blob) for file in model.files}
    return Model(
        id=model.id,
        name=model.name,
        size_bytes=model.onnx.size_bytes + sum(file.size_bytes for file in files.values()),
        created_at=as_time(model.created_at),
        description=description,
        onnx=stored_file(model.onnx),
        files=files,
        missing_files=[file.location for file in description.external_files if file.location not in files],
    )
