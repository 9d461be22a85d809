"""Routes for clean-up."""

from engine_service.api.routing import ServiceDep, router_for
from engine_service.usecases.storage import clean_up
from engine_service.wire.admin import CleanUp, CleanUpRequest

router = router_for("admin", "administration")


@router.post("/gc")
def collect_garbage(service: ServiceDep, body: CleanUpRequest) -> CleanUp:
    """Applies retention and frees what nothing refers to. Safe beside uploads and builds."""
    return clean_up.clean_up(service, body)
