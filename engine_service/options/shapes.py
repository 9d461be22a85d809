"""Shape ranges and optimisation profiles."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from engine_service.options.shape_text import format_shape, parse_shape
from engine_service.validation import WHOLE_NUMBER


def _shape_from_text(value: Any) -> Any:
    return parse_shape(value) if isinstance(value, str) else value


# Negative numbers are allowed here because a shape tensor's range holds values, such as -1 for Reshape.
Shape = Annotated[
    list[Annotated[StrictInt, Field(ge=-(2**63), lt=2**63), WHOLE_NUMBER]],
    BeforeValidator(_shape_from_text),
    Field(max_length=64),
]


def _fill_range(given: dict[str, Any]) -> dict[str, Any]:
    """Copies missing bounds from the others, in trtexec's order."""
    sources = {"min": ("min", "opt", "max"), "opt": ("opt", "max", "min"), "max": ("max", "opt", "min")}
    filled = {
        bound: next((given[name] for name in order if given.get(name) is not None), None)
        for bound, order in sources.items()
    }
    return {**given, **filled}


class ShapeRange(BaseModel):
    """The shapes that an input may take; for a shape tensor, the values. One shape alone stands for all three."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    min: Shape
    opt: Shape
    max: Shape

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            value = {"opt": value}
        return _fill_range(value) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _ordered(self) -> "ShapeRange":
        spelled = f"min {format_shape(self.min)}, opt {format_shape(self.opt)}, max {format_shape(self.max)}"
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError(f"min, opt and max need the same number of dimensions, but are {spelled}")
        if any(not low <= usual <= high for low, usual, high in zip(self.min, self.opt, self.max, strict=True)):
            raise ValueError(f"every dimension needs min <= opt <= max, but the range is {spelled}")
        return self


class AxisRange(BaseModel):
    """The sizes that a named axis may take: `4`, `1:8` (tuned for 8) or `1:4:8`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    min: int = Field(ge=0, lt=2**63)
    opt: int = Field(ge=0, lt=2**63)
    max: int = Field(ge=0, lt=2**63)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            value = str(value).split(":")
        if isinstance(value, list):
            bounds = {1: ("opt",), 2: ("min", "max"), 3: ("min", "opt", "max")}.get(len(value))
            if bounds is None:
                raise ValueError("an axis range is SIZE, MIN:MAX or MIN:OPT:MAX")
            value = dict(zip(bounds, value, strict=True))
        return _fill_range(value) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _ordered(self) -> "AxisRange":
        if not self.min <= self.opt <= self.max:
            raise ValueError(f"an axis needs min <= opt <= max, but the range is {self.min}:{self.opt}:{self.max}")
        return self


Profile = dict[str, ShapeRange]
