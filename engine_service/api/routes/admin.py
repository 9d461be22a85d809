"""Routes for clean-up and tokens."""

from engine_service.api.routing import ServiceDep, router_for
from engine_service.usecases.fleet import tokens
from engine_service.usecases.storage import clean_up
from engine_service.wire.admin import CleanUp, CleanUpRequest, NewToken, Token, TokenRequest
from engine_service.wire.common import Page

router = router_for("admin", "administration")


@router.post("/gc")
def collect_garbage(service: ServiceDep, body: CleanUpRequest) -> CleanUp:
    """Applies retention and frees what nothing refers to. Safe beside uploads and builds."""
    return clean_up.clean_up(service, body)


@router.post("/tokens", status_code=201)
def create_token(service: ServiceDep, body: TokenRequest) -> NewToken:
    """Creates a token. The first one ends open access for good."""
    return tokens.create_token(service, body)


@router.get("/tokens")
def list_tokens(service: ServiceDep) -> Page[Token]:
    return Page(items=tokens.list_tokens(service))


@router.delete("/tokens/{name}")
def revoke_token(service: ServiceDep, name: str) -> Token:
    return tokens.revoke_token(service, name)
