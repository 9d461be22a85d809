"""The client's calls that put the history to work."""

import hashlib
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from engine_service.client.api import BuildClient, name_model
from engine_service.client.documents import build_path
from engine_service.client.local_files import StrPath, atomic_file
from engine_service.client.transport import segment
from engine_service.errors import ServiceError
from engine_service.files import pieces_of, write_pieces
from engine_service.findings.difference import Difference
from engine_service.options.compatibility import Machine
from engine_service.validation import validated
from engine_service.wire.common import Page, file_stem
from engine_service.wire.delivery import Match
from engine_service.wire.models import Model
from engine_service.wire.names import join_labels
from engine_service.wire.sweeps import RebuildRequest, Sweep, SweepRequest, SweepSummary
from engine_service.wire.tactics import LayerHistory, MissedTactic, TacticHit, TacticQuery


class Client(BuildClient):
    """Every refusal is raised as `ServiceError`. The URL and token default to their `ENGINE_SERVICE_*` variables."""

    def diff(self, a: str, b: str, fail_if: Sequence[str] = ()) -> Difference:
        answer = self.transport.request("GET", "/diff", params={"a": a, "b": b, "fail_if": list(fail_if)})
        return TypeAdapter(Difference).validate_python(answer)

    def tactics(self, **query: Any) -> Iterator[TacticHit]:
        """`query` holds the fields of `TacticQuery`."""
        return self._items(Page[TacticHit], "/tactics", validated(TacticQuery, query).model_dump())

    def layer_history(self, layer: str, **query: Any) -> LayerHistory:
        params = validated(TacticQuery, {"layer": layer, **query}).model_dump()
        return LayerHistory.model_validate(self.transport.request("GET", "/tactics/history", params=params))

    def missed_tactics(self, build_id: str) -> list[MissedTactic]:
        return list(self._items(Page[MissedTactic], build_path(build_id, "/missed-tactics"), {}))

    def sweep(self, model: Model | str, matrix: Mapping[str, Sequence[Any]], **fields: Any) -> Sweep:
        """`fields` are those of `SweepRequest`, such as options, trtexec and preview."""
        request = validated(SweepRequest, {"matrix": matrix, **fields} | name_model(model, fields.get("name")))
        return Sweep.model_validate(self.transport.create("/sweeps", request.as_given()))

    def rebuild(self, model_id: str, target: str | Mapping[str, Any], **fields: Any) -> Sweep:
        request = validated(RebuildRequest, {"target": target, **fields}).model_dump(mode="json", exclude_defaults=True)
        return Sweep.model_validate(self.transport.create(f"/models/{segment(model_id)}/rebuild", request))

    def sweeps(self) -> Iterator[SweepSummary]:
        return self._items(Page[SweepSummary], "/sweeps", {})

    def get_sweep(self, sweep_id: str) -> Sweep:
        return Sweep.model_validate(self.transport.request("GET", f"/sweeps/{segment(sweep_id)}"))

    def wait_for_sweep(self, sweep_id: str) -> Sweep:
        while not (sweep := self.get_sweep(sweep_id)).ended:
            self.wait(next(cell.build.id for cell in sweep.items if cell.build and not cell.build.has_ended))
        return sweep

    def cancel_sweep(self, sweep_id: str) -> Sweep:
        return Sweep.model_validate(self.transport.request("POST", f"/sweeps/{segment(sweep_id)}/cancel"))

    def retry_sweep(self, sweep_id: str) -> Sweep:
        return Sweep.model_validate(self.transport.create(f"/sweeps/{segment(sweep_id)}/retry"))

    def find_engine(
        self,
        name: str,
        machine: Machine | None = None,
        *,
        target: str | None = None,
        labels: Mapping[str, str] | Sequence[str] = (),
    ) -> Match:
        """The newest engine of that name that the machine, or one like the target, can load."""
        params = (machine or Machine()).model_dump() | {"name": name, "label": join_labels(labels), "target": target}
        return Match.model_validate(self.transport.request("GET", "/engines/match", params=params))

    def export_triton(self, build_id: str, repository: StrPath, version: int = 1) -> Path:
        """Returns the model's folder. The engine goes first, so that Triton never sees a config without it."""
        config = b"".join(self.transport.read_pieces(build_path(build_id, "/triton-config")))
        folder = Path(repository, file_stem(self.get(build_id).name))
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        self.download_engine(build_id, folder / str(version) / "model.plan")
        with atomic_file(folder / "config.pbtxt") as partial_path:
            partial_path.write_bytes(config)
        return folder

    def export_bundle(self, build_id: str, destination: StrPath) -> Path:
        engine = self.get(build_id).engine
        with atomic_file(Path(destination)) as partial_path:
            write_pieces(partial_path, self.transport.read_pieces(build_path(build_id, "/bundle.tar")))
            if engine and _member_sha256(partial_path, engine.filename) != engine.sha256:
                raise ServiceError(
                    "checksum-mismatch", "The bundle's engine is not the stored one.", "Export it again."
                )
        return Path(destination)


def _member_sha256(archive_path: Path, name: str) -> str:
    digest = hashlib.sha256()
    with tarfile.open(archive_path) as archive:
        member = archive.extractfile(name)
        for piece in pieces_of(member) if member else ():
            digest.update(piece)
    return digest.hexdigest()
