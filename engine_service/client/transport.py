"""HTTP requests, with refusals raised as `ServiceError` and transfers verified."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from engine_service.errors import ServiceError
from engine_service.files import pieces_of
from engine_service.wire.common import ErrorBody, StoredFile

Progress = Callable[[str, int, int], None]
"""Called with what is being transferred, the bytes done, and the bytes in all."""

_DOWNLOAD_TRIES = 3
_GATEWAY_STATUSES = (502, 503, 504)


class ServerUnreachable(ServiceError):
    def __init__(self, url: object, reason: object) -> None:
        super().__init__(
            "server-unreachable",
            f"The server at {url} cannot be reached: {reason}",
            "Check that it is running and that ENGINE_SERVICE_URL is right.",
            status=503,
        )


def segment(text: str) -> str:
    """Keeps an id from being read as a path of its own."""
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%20"


@contextmanager
def atomic_file(destination: Path) -> Iterator[Path]:
    """Yields a path beside the destination, which takes its place only if the block ends well."""
    partial_path = destination.with_name(f".{destination.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        yield partial_path
        os.replace(partial_path, destination)
    finally:
        partial_path.unlink(missing_ok=True)


class Transport:
    def __init__(self, url: str, token: str | None, progress: Progress | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._progress = progress or (lambda *_: None)
        token = (token or "").strip()
        try:
            if not (token.isascii() and token.isprintable()):
                raise ValueError("the token holds characters that no token has")
            self._http = httpx.Client(
                base_url=f"{self.url}/api/v1",
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(900, connect=10),
                verify=self.url.startswith("https"),  # loading the certificates is slow, and plain HTTP needs none
                trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "localhost", "::1"),
            )
        except (httpx.InvalidURL, ValueError) as error:
            hint = "Check ENGINE_SERVICE_URL and ENGINE_SERVICE_TOKEN."
            raise ServiceError("invalid-setting", f"Cannot use {url!r}: {error}.", hint) from error

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        if "params" in arguments:
            arguments["params"] = {name: value for name, value in arguments["params"].items() if value is not None}
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.TransportError as error:
            raise ServerUnreachable(self.url, str(error) or type(error).__name__) from error

    def _refusal(self, response: httpx.Response) -> ServiceError:
        try:
            return ServiceError.of(ErrorBody.model_validate_json(response.read()).error, status=response.status_code)
        except ValidationError:
            if response.status_code in _GATEWAY_STATUSES:
                return ServerUnreachable(self.url, f"a proxy answered {response.status_code}")
            message = f"{self.url} answered {response.status_code}, and not as engine-service does."
            hint = "Check ENGINE_SERVICE_URL, and the limits of any proxy in between."
            return ServiceError("unexpected-response", message, hint, status=response.status_code)

    def request(self, method: str, path: str, body: BaseModel | None = None, **arguments: Any) -> Any:
        """Returns the answer's JSON, or None if it has none."""
        if body is not None:
            arguments["json"] = body.model_dump(mode="json", exclude_defaults=True)
        with self.stream(method, path, **arguments) as response:
            if not response.read():
                return None
            try:
                return response.json()
            except ValueError:
                raise self._refusal(response) from None

    def upload(
        self, method: str, path: str, source: Path, params: Mapping[str, Any], headers: Mapping[str, str] | None = None
    ) -> Any:
        size_bytes = source.stat().st_size

        def content() -> Iterator[bytes]:
            with source.open("rb") as file:
                for chunk in pieces_of(file):
                    yield chunk
                    self._progress(f"Uploading {source.name}", file.tell(), size_bytes)

        all_headers = {"Content-Length": str(size_bytes), "Content-Type": "application/octet-stream", **(headers or {})}
        return self.request(method, path, params=params, headers=all_headers, content=content())

    def download(
        self, path: str, expected: StoredFile, destination: Path, headers: Mapping[str, str] | None = None
    ) -> None:
        """A broken transfer resumes. The file appears only when it is whole and its hash is right."""
        digest = hashlib.sha256()
        with atomic_file(destination) as partial_path, partial_path.open("wb") as file:
            for tries_left in reversed(range(_DOWNLOAD_TRIES)):
                resume = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
                try:
                    with self.stream("GET", path, headers={**(headers or {}), **resume}) as response:
                        for chunk in response.iter_bytes():
                            digest.update(chunk)
                            file.write(chunk)
                            self._progress(f"Downloading {destination.name}", file.tell(), expected.size_bytes)
                    break
                except ServerUnreachable:
                    if not tries_left:
                        raise
            if digest.hexdigest() != expected.sha256:
                raise ServiceError(
                    "checksum-mismatch",
                    f"The download has SHA-256 {digest.hexdigest()}, not {expected.sha256}, so it was discarded.",
                    "Download it again; if that fails too, look at any proxy in between.",
                )
