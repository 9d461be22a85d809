"""Shapes that several resources share."""

import re
from typing import Annotated, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from engine_service.errors import Problem

Item = TypeVar("Item")
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]


class RequestBody(BaseModel):
    """A misspelt field is refused rather than ignored."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = None
    """Pass it as `cursor` for the next page."""


class StoredFile(BaseModel):
    sha256: str
    size_bytes: int


class ErrorBody(BaseModel):
    error: Problem


def file_stem(name: str) -> str:
    """Safe in a header, a shell and any file system."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", re.sub(r"(?i)\.onnx$", "", name)).strip("._-")[:80] or "model"
