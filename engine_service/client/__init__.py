"""The typed HTTP client that users, the CLI and workers share."""

from engine_service.client.history import Client
from engine_service.client.transport import ServerUnreachable
from engine_service.errors import ServiceError

__all__ = ["Client", "ServerUnreachable", "ServiceError"]
