"""Paths of the files that belong to a model."""

from pathlib import PurePosixPath, PureWindowsPath

from engine_service.errors import Evidence, ServiceError


def safe_location(location: str) -> str:
    """Returns the normalised relative path; anything that could leave the model's folder is refused."""
    path, on_windows = PurePosixPath(location), PureWindowsPath(location)
    if (
        not path.parts
        or on_windows.anchor
        or ".." in on_windows.parts
        or not location.isprintable()
        or len(location) > 1000
        or any(len(part.encode()) > 255 for part in path.parts)
    ):
        raise ServiceError(
            "unsafe-location",
            f"The file location {location[:300]!r} is not a plain path inside the model's folder.",
            "Save the model again with its external data beside it, under a relative name without '..'.",
            [Evidence("a location that is refused", subject=ascii(location[:300]))],
        )
    return str(path)
