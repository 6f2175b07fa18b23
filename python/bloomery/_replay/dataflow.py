"""Follows what each tensor of a pass was computed from. Views share the record of their storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

# It depends on a weight or a float input. Masks and rope's angles do not.
LIVE = 1
# Indices that depend on a choice, such as that of the top k experts.
CHOSEN = 2
# Rows that such indices selected. Which rows those are, and their order, is up to the engine.
ROUTED = 4
# The scores of what was chosen. Their order is up to the engine.
PICKED = 8
# It has passed through a product of two activations, as in attention.
MIXED = 16

GATHERS = {"index", "index_select", "embedding"}
SCATTERS = {"index_add", "index_put", "_index_put_impl", "scatter", "scatter_add", "index_copy"}


class Node(NamedTuple):
    # `stage`, `weight`, `input` or `choice`. Or a module call: `code` if it ran an operation on the
    # way, and `passed` if it only handed the tensor on.
    kind: str
    key: str


class Flow(NamedTuple):
    nodes: frozenset[Node] = frozenset()
    flags: int = 0

    def keys(self, kind: str) -> list[str]:
        return sorted(node.key for node in self.nodes if node.kind == kind)

    def plus(self, kind: str, key: str, flags: int = 0) -> Flow:
        return Flow(self.nodes | {Node(kind, key)}, self.flags | flags)

    def is_weight(self) -> bool:
        kinds = {node.kind for node in self.nodes}
        return "weight" in kinds and kinds <= {"weight", "code", "passed"}


NOTHING = Flow()


class Dataflow:
    def __init__(self) -> None:
        self.flows: WeakKeyDictionary[object, Flow] = WeakKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Flow:
        return self.flows.get(tensor.untyped_storage(), NOTHING)

    def __setitem__(self, tensor: Tensor, flow: Flow) -> None:
        self.flows[tensor.untyped_storage()] = flow

    def follow(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], call: str
    ) -> Flow:
        """Enters the `outputs` of the operation `name`, and gives what they were computed from."""
        flows = [self[tensor] for tensor in inputs]
        nodes, flags = {Node("code", call)}, 0
        for flow in flows:
            nodes |= flow.nodes
            flags |= flow.flags
        if flags & CHOSEN and name in GATHERS:
            flags |= ROUTED
        elif flags & CHOSEN and name == "gather":
            flags |= PICKED
        elif name in SCATTERS:
            flags &= ~(ROUTED | PICKED)
        elif name == "nonzero":
            flags |= CHOSEN
        elif name == "bmm" and all(flow.flags & LIVE and not flow.is_weight() for flow in flows):
            flags |= MIXED
        whole = Flow(frozenset(nodes), flags)
        for output in outputs:
            kept = flags & ~CHOSEN if output.is_floating_point() else flags & ~(ROUTED | PICKED)
            sizes = (
                x.numel() for x, flow in zip(inputs, flows, strict=True) if flow.flags & PICKED
            )
            if kept & PICKED and output.numel() > max(sizes, default=output.numel()):
                kept &= ~PICKED
            self[output] = Flow(whole.nodes, kept)
        return whole
