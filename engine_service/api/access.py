"""Decides who is calling, from the request's headers alone."""

import hmac
import ipaddress
import secrets
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import Request

from engine_service.builds.service import Service
from engine_service.errors import ServiceError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    service: Service
    local_worker_token: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)

    def authorize(self, request: Request, needed: str) -> None:
        token = request.headers.get("authorization", "").partition(" ")[2]
        if needed == "worker" and not hmac.compare_digest(token.encode(), self.local_worker_token.encode()):
            raise ServiceError("unauthenticated", "This route is for workers.", "Send a worker's token.", status=401)
        origin = request.headers.get("origin")
        if not is_loopback(request.url.hostname) or (origin and urlsplit(origin).netloc != request.url.netloc):
            raise ServiceError("foreign-origin", "Only local callers are served.", "Use localhost.", status=403)
