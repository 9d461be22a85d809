"""Takes a model, its files and a build request in one step."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sqlalchemy import select

from engine_service.builds.files import upload_file
from engine_service.builds.models import add_model_files, remove_unused_models, upload_model
from engine_service.builds.service import Service, release_blob
from engine_service.builds.submit import submit_build
from engine_service.errors import ServiceError
from engine_service.options.build_options import validate_options
from engine_service.store.database import now
from engine_service.store.tables import BlobRow, ModelRow
from engine_service.wire.builds import Build
from engine_service.wire.requests import BuildRequest


@dataclass
class Uploads:
    model: Iterable[bytes]
    external_data: dict[str, Iterable[bytes]] = field(default_factory=dict)
    option_files: dict[str, Iterable[bytes]] = field(default_factory=dict)


def upload_and_submit(service: Service, request: BuildRequest, uploads: Uploads, submitted_by: str | None) -> Build:
    """A refusal removes again what this call stored."""
    with service.database.read() as session:
        started_at = now(session)
    model_ids: list[str] = []
    file_sha256s: list[str] = []

    def store(files: dict[str, Iterable[bytes]]) -> dict[str, str]:
        stored = {name: upload_file(service, content).sha256 for name, content in files.items()}
        file_sha256s.extend(stored.values())
        return stored

    try:
        model_ids.append(upload_model(service, uploads.model, request.name or "model").id)
        if uploads.external_data:
            model_ids.append(add_model_files(service, model_ids[0], store(uploads.external_data)).id)
        options = validate_options(request.options.non_defaults() | store(uploads.option_files))
        return submit_build(
            service, request.model_copy(update={"model": model_ids[-1], "options": options}), submitted_by
        )
    except ServiceError:
        with service.transaction() as session:
            remove_unused_models(session, ModelRow.id.in_(model_ids), ModelRow.created_at >= started_at)
            new_files = select(BlobRow.sha256).where(BlobRow.sha256.in_(file_sha256s), BlobRow.created_at >= started_at)
            for sha256 in session.scalars(new_files):
                release_blob(session, sha256)
        raise
