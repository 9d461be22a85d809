"""The typed HTTP client that users, the CLI and workers share."""

from typing import TYPE_CHECKING

from engine_service.errors import ServerUnreachable, ServiceError

if TYPE_CHECKING:
    from engine_service.client.history import Client

__all__ = ["Client", "ServerUnreachable", "ServiceError"]


def __getattr__(name: str) -> object:
    """The typed client loads at first use, so that `documents` can be imported without it."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from engine_service.client.history import Client

    return Client
