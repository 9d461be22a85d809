"""Finds the inputs whose values set a shape. Their profile entries hold values, not dimensions."""

from dataclasses import dataclass

from engine_service.graph.preflight.sites import Site
from engine_service.graph.preflight.subject import Subject

# Operator: the inputs that decide its output's shape.
_SHAPE_INPUTS = {
    "BlackmanWindow": (0,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
# Shape calculations can pass through these; after any other, the shape may count as data-dependent instead.
_SHAPE_ARITHMETIC = frozenset(
    "Add Cast Concat Div Gather Identity Max Min Mul Reshape Slice Squeeze Sub Unsqueeze".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class ShapeUse:
    site: Site
    is_certain: bool


def find_shape_tensors(subject: Subject) -> dict[str, ShapeUse]:
    uses: dict[str, ShapeUse] = {}
    for site in subject.sites_of(*_SHAPE_INPUTS):
        for name in filter(None, map(site.input, _SHAPE_INPUTS[site.operator])):
            sources = [source for source in site.scope.value_sources(name) if _could_be_one(subject, source)]
            direct = _direct_sources(site, name) if sources and site.is_built else set()
            for source in sources:
                is_certain = source in direct and subject.inputs[source].type in ("INT32", "INT64")
                if source not in uses or (is_certain and not uses[source].is_certain):
                    uses[source] = ShapeUse(site, is_certain)
    return uses


def _could_be_one(subject: Subject, name: str) -> bool:
    shape = subject.inputs[name].shape
    return shape is not None and len(shape) <= 2 and all(isinstance(size, int) and size <= 64 for size in shape)


def _direct_sources(site: Site, name: str) -> set[str]:
    reached: set[str] = set()
    pending = [name]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            node = site.scope.producers.get(name)
            if node is not None and node.op_type in _SHAPE_ARITHMETIC:
                pending += node.input
    return reached
