"""The client's calls for models, builds and their results."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from pydantic import TypeAdapter

from engine_service.buildlog.report import Candidate, Layer, Run
from engine_service.client.documents import Document, DocumentClient, build_path
from engine_service.client.local_files import HashedFile, StrPath, default_name
from engine_service.client.transport import Progress, Transport
from engine_service.files import pieces_of
from engine_service.options.build_options import BuildOptions, validate_options
from engine_service.validation import validated
from engine_service.wire.admin import CleanUp, CleanUpRequest
from engine_service.wire.builds import Build, BuildList, Check
from engine_service.wire.common import Page, StoredFile
from engine_service.wire.layers import CandidateFilter, LayerFilter
from engine_service.wire.manifest import Manifest
from engine_service.wire.models import Model
from engine_service.wire.names import join_labels
from engine_service.wire.requests import BuildFilter, BuildRequest
from engine_service.wire.work import TargetStatus, Worker

Item = TypeVar("Item")
_Self = TypeVar("_Self", bound="BuildClient")

DEFAULT_URL = "http://127.0.0.1:8000"


class BuildClient:
    def __init__(self, url: str | None = None, token: str | None = None, *, progress: Progress | None = None) -> None:
        self.transport = Transport(
            url or os.environ.get("ENGINE_SERVICE_URL") or DEFAULT_URL,
            token or os.environ.get("ENGINE_SERVICE_TOKEN"),
            progress,
        )
        self.documents = DocumentClient(self.transport)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.transport.close()

    def upload_model(self, path: StrPath, name: str | None = None) -> Model:
        """Also sends the external data that lies beside the model. What the server already has is not sent."""
        return Model.model_validate(self.documents.upload_model(HashedFile(path), name))

    def upload_file(self, path: StrPath) -> StoredFile:
        """For the options that take a file's SHA-256: `samples`, `calibration_cache` and `timing_cache`."""
        return StoredFile.model_validate(self.documents.upload_file(path))

    def submit(
        self,
        model: Model | str,
        options: BuildOptions | Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Build:
        """`fields` are those of `BuildRequest`, such as trtexec, target, name, labels and timeout_s."""
        return Build.model_validate(self.documents.submit(_request(model, options, fields), idempotency_key))

    def check(
        self, model: Model | str, options: BuildOptions | Mapping[str, Any] | None = None, **fields: Any
    ) -> Check:
        """Preflight only; takes what `submit` takes."""
        return Check.model_validate(self.documents.check(_request(model, options, fields)))

    def build(self, path: StrPath, options: BuildOptions | Mapping[str, Any] | None = None, **fields: Any) -> Build:
        """Uploads, submits and waits. A build that fails is returned, not raised: look at its `state`."""
        return self.wait(self.submit(self.upload_model(path), options, **fields).id)

    def get(self, build_id: str, wait_s: float = 0) -> Build:
        return Build.model_validate(self.documents.get(build_id, wait_s))

    def wait(
        self, build_id: str, timeout_s: float = float("inf"), on_update: Callable[[Build], None] | None = None
    ) -> Build:
        """Returns when the build has ended or the time is up, and sits out a server restart of up to a minute."""
        typed_update = (lambda build: on_update(Build.model_validate(build))) if on_update else None
        return Build.model_validate(self.documents.wait(build_id, timeout_s, typed_update))

    def list_builds(self, *, cursor: str | None = None, limit: int | None = None, **filters: Any) -> Page[Build]:
        """One page, newest first. `filters` are the fields of `BuildFilter`."""
        params = _build_filter(filters) | {"cursor": cursor, "limit": limit}
        return Page[Build].model_validate(self.transport.request("GET", "/builds", params=params))

    def builds(self, **filters: Any) -> Iterator[Build]:
        """All that match, newest first."""
        return self._items(Page[Build], "/builds", _build_filter(filters))

    def import_log(
        self, log: StrPath | IO[bytes], name: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Build]:
        """Each run in the log becomes a build."""
        params: dict[str, Any] = {"name": name, "label": join_labels(labels or ())}
        if isinstance(log, str | os.PathLike):
            params["name"] = name or default_name(Path(log))
            answer = self.transport.upload("POST", "/imports", Path(log), params)
        else:
            answer = self.transport.request("POST", "/imports", params=params, content=pieces_of(log))
        return BuildList.model_validate(answer).builds

    def reparse(self, build_id: str) -> list[Build]:
        """Returns every build that shares the log."""
        return BuildList.model_validate(self.transport.request("POST", build_path(build_id, "/reparse"))).builds

    def cancel(self, build_id: str) -> Build:
        return Build.model_validate(self.documents.cancel(build_id))

    def retry(self, build_id: str) -> Build:
        return Build.model_validate(self.documents.retry(build_id))

    def pin(self, build_id: str, *, pinned: bool = True) -> Build:
        return Build.model_validate(self.transport.request("PUT" if pinned else "DELETE", build_path(build_id, "/pin")))

    def gc(self, **fields: Any) -> CleanUp:
        """`fields` are those of `CleanUpRequest`."""
        return CleanUp.model_validate(self.transport.request("POST", "/gc", validated(CleanUpRequest, fields)))

    def delete(self, build_id: str) -> None:
        self.transport.request("DELETE", build_path(build_id))

    def manifest(self, build_id: str) -> Manifest:
        return Manifest.model_validate(self.documents.manifest(build_id))

    def download_engine(self, build_id: str, destination: StrPath = ".") -> Path:
        """Verified, and atomic. If the destination is a folder, the engine keeps its own file name there."""
        return self.documents.download_engine(self.documents.get(build_id), destination)

    def download_file(self, build_id: str, role: str, destination: StrPath) -> Path:
        """One of the build's `files`, such as `prepared-model`, whose external data is then saved beside it."""
        return self.documents.download_file(self.documents.get(build_id), role, destination)

    def log(
        self, build_id: str, *, offset: int = 0, follow: bool = False, attempt: int | None = None
    ) -> Iterator[bytes]:
        if follow:
            return self.documents.follow_log(build_id, offset, attempt)
        return self.transport.read_pieces(build_path(build_id, "/log"), params={"offset": offset, "attempt": attempt})

    def layers(self, build_id: str, **filters: Any) -> Iterator[Layer]:
        """`filters` are the fields of `LayerFilter`."""
        return self._items(Page[Layer], build_path(build_id, "/layers"), validated(LayerFilter, filters).model_dump())

    def candidates(self, build_id: str, **filters: Any) -> Iterator[Candidate]:
        """`filters` are the fields of `CandidateFilter`."""
        params = validated(CandidateFilter, filters).model_dump()
        return self._items(Page[Candidate], build_path(build_id, "/candidates"), params)

    def report(self, build_id: str) -> Run:
        """What the log says, without its layers and candidates."""
        return TypeAdapter(Run).validate_python(self.transport.request("GET", build_path(build_id, "/report")))

    def layer_info(self, build_id: str) -> dict[str, Any]:
        """The layers in the format of TensorRT's engine inspector, as trtexec's --exportLayerInfo writes it."""
        return self.documents.layer_info(build_id)

    def export_csv(self, build_id: str, rows: Literal["layers", "candidates"], **filters: Any) -> Iterator[bytes]:
        return self.transport.read_pieces(build_path(build_id, f"/{rows}.csv"), params=filters)

    def targets(self) -> list[TargetStatus]:
        return list(self._items(Page[TargetStatus], "/targets", {}))

    def workers(self) -> list[Worker]:
        return list(self._items(Page[Worker], "/workers", {}))

    def _items(self, page_type: type[Page[Item]], path: str, params: dict[str, Any]) -> Iterator[Item]:
        cursor = None
        while True:
            page = page_type.model_validate(self.transport.request("GET", path, params=params | {"cursor": cursor}))
            yield from page.items
            if (cursor := page.next) is None:
                return


def _request(model: Model | str, options: BuildOptions | Mapping[str, Any] | None, fields: dict[str, Any]) -> Document:
    typed = options if isinstance(options, BuildOptions) else validate_options(options or {})
    return validated(BuildRequest, {"options": typed, **fields} | name_model(model, fields.get("name"))).as_given()


def name_model(model: Model | str, name: str | None) -> Document:
    """Returns a request's `model` and `name`. The name goes along, since another upload may rename the model."""
    return {"model": model, "name": name} if isinstance(model, str) else {"model": model.id, "name": name or model.name}


def _build_filter(filters: dict[str, Any]) -> Document:
    return validated(BuildFilter, filters | {"label": join_labels(filters.get("label") or ())}).model_dump()
