"""One timing cache for each exact target. Only a builder can merge two, so the server offers compare-and-swap."""

from collections.abc import Iterable

from engine_service.errors import ServiceError
from engine_service.store.tables import TargetRow
from engine_service.usecases.attempts.write import AttemptKey, current_job, hold_attempt
from engine_service.usecases.core.rows import find_target, stored_file
from engine_service.usecases.core.service import Service, release_blob
from engine_service.wire.common import StoredFile


def _usable(target: TargetRow) -> StoredFile | None:
    return stored_file(target.timing_cache) if target.timing_cache and not target.timing_cache.damaged else None


def current_timing_cache(service: Service, key: AttemptKey) -> StoredFile | None:
    with service.database.read() as session:
        return _usable(session.get_one(TargetRow, current_job(session, key).target_id))


def replace_timing_cache(
    service: Service, key: AttemptKey, content: Iterable[bytes], sha256: str, replaces: str | None
) -> None:
    with service.blobs.stage(content, sha256) as staged, service.transaction() as session:
        target = find_target(session, str(hold_attempt(service, session, key)[1].target_id), lock=True)
        current = _usable(target)
        if current and current.sha256 not in (replaces, sha256):
            message = "Another worker has written the timing cache since this one fetched it."
            raise ServiceError("timing-cache-changed", message, "Fetch it, merge, and send it again.", status=409)
        staged.adopt(session)
        release_blob(session, target.timing_cache_sha256)
        target.timing_cache_sha256 = staged.sha256


def clear_timing_cache(service: Service, target_id: str) -> None:
    with service.transaction() as session:
        target = find_target(session, target_id, lock=True)
        release_blob(session, target.timing_cache_sha256)
        target.timing_cache_sha256 = None
