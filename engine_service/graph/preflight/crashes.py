"""Finds malformed nodes that kill the parser instead of being reported by it."""

from collections.abc import Iterator

from engine_service.graph.preflight.faults import Fault
from engine_service.graph.preflight.sites import Site
from engine_service.graph.preflight.subject import Subject

_HINT = "The file is invalid ONNX. Export the model again, or undo the tool that rewrote this node."


def check_malformed_nodes(subject: Subject) -> Iterator[Fault]:
    for site in subject.sites_of(*_RULES):
        if cause := _RULES[site.operator](site):
            yield Fault(site, "malformed-node", "error" if site.is_imported else "warning", cause, _HINT)


def _block_size(site: Site) -> str | None:
    size = site.attribute("blocksize", 1)
    return f"blocksize is {size}, but must be positive" if size < 1 else None


def _top_k(site: Site) -> str | None:
    k = site.constant(1)
    return f"K holds {k.size} numbers, but must hold exactly one" if k is not None and k.size != 1 else None


def _loop(site: Site) -> str | None:
    body = site.attribute("body")
    carried = max(len(site.node.input) - 2, 0)
    if body is not None and (len(body.input) < carried + 2 or len(body.output) < carried + 1):
        return (
            f"its body has {len(body.input)} inputs and {len(body.output)} outputs, "
            f"but needs at least {carried + 2} and {carried + 1}"
        )
    return None


_RULES = {"DepthToSpace": _block_size, "SpaceToDepth": _block_size, "TopK": _top_k, "Loop": _loop}
