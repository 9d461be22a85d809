"""Notes which ONNX node each layer was made for, since the parser leaves its helper layers nameless."""

from __future__ import annotations

import re
from bisect import bisect_right
from typing import Any

_NODE_BEGINS = re.compile(r"Parsing node: (.*) \[(\w+)\]$")
_REFUSED_OPERATOR = re.compile(r"While parsing node number \d+ \[(\w+)")
_HELPER_LAYER = re.compile(r"\(Unnamed Layer\* \d+\) \[\w+\]|ONNXTRT_\w+")


class LayerOrigins:
    def __init__(self, network: Any) -> None:
        self._network = network
        self._open_nodes: list[tuple[str, str]] = []
        self._first_layers: list[int] = []
        self._nodes: list[tuple[str, str]] = []

    def read(self, message: str) -> None:
        """Takes each message of the parser. A Loop's node stays open while those of its body are parsed."""
        begun = _NODE_BEGINS.match(message)
        if begun:
            self._open_nodes.append((begun[1], begun[2]))
        elif self._open_nodes and message.startswith("{} [{}] outputs".format(*self._open_nodes[-1])):
            self._open_nodes.pop()
        else:
            return
        if self._open_nodes:
            self._first_layers.append(self._network.num_layers)
            self._nodes.append(self._open_nodes[-1])

    def of_layers_in(self, errors: list[str]) -> list[dict[str, str]]:
        """Returns, as evidence, each helper layer that the errors name, with its node as the subject."""
        named = {name for error in errors for name in _HELPER_LAYER.findall(error)}
        evidence = []
        for index in range(self._network.num_layers if named and self._nodes else 0):
            name = self._network.get_layer(index).name
            node, operator = self._nodes[max(bisect_right(self._first_layers, index) - 1, 0)]
            if name in named:
                evidence.append({"text": name, "subject": f"a layer of node {node} ({operator})"})
        return evidence


def refused_operators(errors: list[str]) -> list[dict[str, str]]:
    """Returns, as evidence, the operator of each node at which the parser stopped."""
    operators = sorted({name for error in errors for name in _REFUSED_OPERATOR.findall(error)})
    return [{"text": f"the parser refuses a {name} node", "subject": name} for name in operators]
