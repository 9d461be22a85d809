"""Turns pydantic's complaints into the service's error shape."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from engine_service.errors import Evidence, ServiceError
from engine_service.options.suggestions import did_you_mean

Parsed = TypeVar("Parsed", bound=BaseModel)

_MOST_COMPLAINTS = 20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def invalid_input(code: str, errors: Sequence[Mapping[str, Any]], known_names: Iterable[str] = ()) -> ServiceError:
    evidence = []
    for error in errors[:_MOST_COMPLAINTS]:
        path = [str(part) for part in error["loc"] if part not in ("body", "query", "path")]
        text = str(error["msg"]).removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            text = "There is no such field." + did_you_mean(path[-1], known_names)
        elif error["type"] == "string_pattern_mismatch" and _CONTROL_CHARACTER.search(error["input"]):
            text = "It holds a tab, line break or other control character"
        evidence.append(Evidence(text, subject=".".join(path) or None))
    message = "; ".join(f"{item.subject}: {item.text}" if item.subject else item.text for item in evidence)
    return ServiceError(code, message, "Correct what the message names and send the request again.", evidence)


def validated(model: type[Parsed], given: Mapping[str, Any], code: str = "invalid-request") -> Parsed:
    try:
        return model.model_validate(dict(given))
    except ValidationError as error:
        raise invalid_input(code, error.errors(), model.model_fields) from error
