"""The client's calls for models, builds and their results."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from pydantic import TypeAdapter

from engine_service.buildlog.report import Candidate, Layer, Run
from engine_service.client.transport import Progress, Transport, segment
from engine_service.errors import ServiceError
from engine_service.files import file_sha256, pieces_of
from engine_service.graph.locations import safe_location
from engine_service.options.build_options import BuildOptions, validate_options
from engine_service.options.validation import validated
from engine_service.settings import limit_exceeded
from engine_service.wire.admin import CleanUp, CleanUpRequest
from engine_service.wire.builds import OUTPUT_FILENAMES, Build, BuildFilter, BuildList, BuildRequest, Check, Manifest
from engine_service.wire.common import Page, StoredFile
from engine_service.wire.layers import CandidateFilter, LayerFilter
from engine_service.wire.models import Model, ModelFiles
from engine_service.wire.work import TargetStatus, Worker

Item = TypeVar("Item")
_Self = TypeVar("_Self", bound="BuildClient")
StrPath = str | os.PathLike[str]

DEFAULT_URL = "http://127.0.0.1:8000"
_LARGEST_UNCHECKED_UPLOAD_BYTES = 256 << 20
_LONG_POLL_S = 30.0
_UPDATE_INTERVAL_S = 0.5
_OUTAGE_PATIENCE_S = 60.0


class BuildClient:
    def __init__(self, url: str | None = None, token: str | None = None, *, progress: Progress | None = None) -> None:
        self.transport = Transport(
            url or os.environ.get("ENGINE_SERVICE_URL") or DEFAULT_URL,
            token or os.environ.get("ENGINE_SERVICE_TOKEN"),
            progress,
        )

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.transport.close()

    def upload_model(self, path: StrPath, name: str | None = None) -> Model:
        """Also sends the external data that lies beside the model. What the server already has is not sent."""
        path = Path(path)
        params = {"name": name or default_name(path)}
        model = Model.model_validate(self._upload_once("/models", path, params))
        # The locations are checked here too, so that no server can talk a client into sending other files.
        beside = {location: path.parent / safe_location(location) for location in model.missing_files}
        files = {location: self.upload_file(file).sha256 for location, file in beside.items() if file.is_file()}
        if not files:
            return model
        return Model.model_validate(
            self.transport.request("POST", f"/models/{model.id}/files", ModelFiles(files=files))
        )

    def upload_file(self, path: StrPath) -> StoredFile:
        """For the options that take a file's SHA-256: `samples`, `calibration_cache` and `timing_cache`."""
        return StoredFile.model_validate(self._upload_once("/files", Path(path), {}))

    def _upload_once(self, collection: str, path: Path, params: Mapping[str, str]) -> Any:
        if (
            size_bytes := path.stat().st_size
        ) > _LARGEST_UNCHECKED_UPLOAD_BYTES:  # a refusal would come only at the end
            limit_bytes = self.transport.request("GET", "/limits")["max_upload_bytes"]
            if size_bytes > limit_bytes:
                raise limit_exceeded(path.name, "max_upload_bytes", limit_bytes)
        sha256 = file_sha256(path)
        try:
            return self.transport.request("GET", f"{collection}/{sha256}")
        except ServiceError as error:
            if error.problem.code != "not-found":
                raise
        return self.transport.upload("POST", collection, path, {**params, "sha256": sha256})

    def submit(
        self, model: Model | str, options: BuildOptions | Mapping[str, Any] | None = None, **fields: Any
    ) -> Build:
        """`fields` are those of `BuildRequest`, such as trtexec, target, name, labels and timeout_s."""
        return Build.model_validate(self.transport.request("POST", "/builds", _request(model, options, fields)))

    def check(
        self, model: Model | str, options: BuildOptions | Mapping[str, Any] | None = None, **fields: Any
    ) -> Check:
        """Preflight only; takes what `submit` takes."""
        return Check.model_validate(self.transport.request("POST", "/checks", _request(model, options, fields)))

    def build(self, path: StrPath, options: BuildOptions | Mapping[str, Any] | None = None, **fields: Any) -> Build:
        """Uploads, submits and waits. A build that fails is returned, not raised: look at its `state`."""
        fields.setdefault("name", default_name(Path(path)))
        return self.wait(self.submit(self.upload_model(path), options, **fields).id)

    def get(self, build_id: str, wait_s: float = 0) -> Build:
        return Build.model_validate(self.transport.request("GET", build_path(build_id), params={"wait": wait_s}))

    def wait(
        self, build_id: str, timeout_s: float = float("inf"), on_update: Callable[[Build], None] | None = None
    ) -> Build:
        """Returns when the build has ended or the time is up, and sits out a server restart of up to a minute."""
        deadline, answered_at = time.monotonic() + timeout_s, time.monotonic()
        while True:
            remaining_s = max(deadline - time.monotonic(), 0)
            try:
                build = self.get(build_id, min(_UPDATE_INTERVAL_S if on_update else _LONG_POLL_S, remaining_s))
            except ServiceError as error:
                if error.status != 503 or not remaining_s or time.monotonic() - answered_at > _OUTAGE_PATIENCE_S:
                    raise
                time.sleep(_UPDATE_INTERVAL_S)
                continue
            answered_at = time.monotonic()
            if build.has_ended or answered_at >= deadline:
                return build
            if on_update:
                on_update(build)

    def list_builds(self, *, cursor: str | None = None, limit: int | None = None, **filters: Any) -> Page[Build]:
        """One page, newest first. `filters` are the fields of `BuildFilter`."""
        params = validated(BuildFilter, filters).model_dump() | {"cursor": cursor, "limit": limit}
        return Page[Build].model_validate(self.transport.request("GET", "/builds", params=params))

    def builds(self, **filters: Any) -> Iterator[Build]:
        """All that match, newest first."""
        return self._items(Page[Build], "/builds", validated(BuildFilter, filters).model_dump())

    def import_log(
        self, log: StrPath | IO[bytes], name: str | None = None, labels: Mapping[str, str] | None = None
    ) -> list[Build]:
        """Each run in the log becomes a build."""
        params: dict[str, Any] = {"name": name, "label": [f"{key}={value}" for key, value in (labels or {}).items()]}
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
        return Build.model_validate(self.transport.request("POST", build_path(build_id, "/cancel")))

    def retry(self, build_id: str) -> Build:
        return Build.model_validate(self.transport.request("POST", build_path(build_id, "/retry")))

    def pin(self, build_id: str, *, pinned: bool = True) -> Build:
        return Build.model_validate(self.transport.request("PUT" if pinned else "DELETE", build_path(build_id, "/pin")))

    def gc(self, **fields: Any) -> CleanUp:
        """`fields` are those of `CleanUpRequest`."""
        return CleanUp.model_validate(self.transport.request("POST", "/gc", validated(CleanUpRequest, fields)))

    def delete(self, build_id: str) -> None:
        self.transport.request("DELETE", build_path(build_id))

    def manifest(self, build_id: str) -> Manifest:
        return Manifest.model_validate(self.transport.request("GET", build_path(build_id, "/manifest")))

    def download_engine(self, build_id: str, destination: StrPath = ".") -> Path:
        """Verified, and atomic. If the destination is a folder, the engine keeps its own file name there."""
        engine, path = self.manifest(build_id).engine, Path(destination)
        path = path / Path(engine.filename).name if path.is_dir() else path
        self.transport.download(build_path(build_id, "/engine"), engine, path)
        return path

    def download_file(self, build_id: str, role: str, destination: StrPath) -> Path:
        """One of the build's `files`, such as `prepared-model`, whose external data is then saved beside it."""
        files, path = self.get(build_id).files, Path(destination)
        if role not in files:
            hint = f"It has: {', '.join(files) or 'none beside its engine'}."
            raise ServiceError("not-found", f"Build {build_id} has no {role} file.", hint, status=404)
        path = path / OUTPUT_FILENAMES[role] if path.is_dir() else path
        if role == "prepared-model" and "prepared-data" in files:
            self.download_file(build_id, "prepared-data", path.parent)
        self.transport.download(build_path(build_id, f"/files/{segment(role)}"), files[role], path)
        return path

    def log(
        self, build_id: str, *, offset: int = 0, follow: bool = False, attempt: int | None = None
    ) -> Iterator[bytes]:
        params = {"offset": offset, "follow": follow, "attempt": attempt}
        with self.transport.stream("GET", build_path(build_id, "/log"), params=params, timeout=None) as response:
            yield from response.iter_bytes()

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
        return dict(self.transport.request("GET", build_path(build_id, "/layer-info")))

    def export_csv(self, build_id: str, rows: Literal["layers", "candidates"], **filters: Any) -> Iterator[bytes]:
        with self.transport.stream("GET", build_path(build_id, f"/{rows}.csv"), params=filters) as response:
            yield from response.iter_bytes()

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


def default_name(path: Path) -> str:
    name = "".join(character if character.isprintable() else "_" for character in path.name)
    return name.removesuffix(".onnx")[:200] or "model"


def build_path(build_id: str, suffix: str = "") -> str:
    return f"/builds/{segment(build_id)}{suffix}"


def _request(
    model: Model | str, options: BuildOptions | Mapping[str, Any] | None, fields: dict[str, Any]
) -> BuildRequest:
    typed = options if isinstance(options, BuildOptions) else validate_options(options or {})
    return validated(BuildRequest, {"model": model if isinstance(model, str) else model.id, "options": typed, **fields})
