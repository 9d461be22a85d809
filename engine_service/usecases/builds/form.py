"""Takes a model, its files and a build request in one step."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from engine_service.files import write_pieces
from engine_service.options.build_options import validate_options
from engine_service.usecases.builds.plan import route_request
from engine_service.usecases.builds.submit import Requester, submit_build
from engine_service.usecases.core.service import Service
from engine_service.usecases.models.files import upload_file
from engine_service.usecases.models.write import add_model_files, upload_model
from engine_service.wire.builds import Build
from engine_service.wire.requests import BuildRequest


@dataclass
class Uploads:
    model: Iterable[bytes]
    external_data: dict[str, Iterable[bytes]] = field(default_factory=dict)
    option_files: dict[str, Iterable[bytes]] = field(default_factory=dict)


def upload_and_submit(service: Service, request: BuildRequest, uploads: Uploads, requester: Requester) -> Build:
    """Stores nothing if the options or the target are refused.

    After a later refusal the files stay for their grace period, as any upload does: another request may have them too.
    """
    route_request(service, _with_files(request, dict.fromkeys(uploads.option_files, "0" * 64)))

    def store(files: dict[str, Iterable[bytes]]) -> dict[str, str]:
        return {name: upload_file(service, content).sha256 for name, content in files.items()}

    with tempfile.TemporaryDirectory(dir=service.scratch_dir) as folder:
        write_pieces(path := Path(folder, "upload"), uploads.model)
        model = upload_model(service, path, request.name)
    if uploads.external_data:
        model = add_model_files(service, model.id, store(uploads.external_data), request.name)
    request = _with_files(request, store(uploads.option_files))
    return submit_build(service, request.model_copy(update={"model": model.id}), requester)


def _with_files(request: BuildRequest, sha256_by_option: dict[str, str]) -> BuildRequest:
    return request.model_copy(update={"options": validate_options(request.options.as_given() | sha256_by_option)})
