"""The module calls and the stages of a pass, and how a stage is laid out as rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .dataflow import LIVE, MIXED, Flow

# The model's own output.
RESULT = "result"
# A narrower row says too little of its own size, so such a stage is judged as one row.
MIN_WIDTH = 8
CATEGORIES = {
    "norm": r"Norm",
    "rope": r"Rotary",
    "embedding": r"Embedding$",
    "projection": r"Linear|Conv\w*$",
    "activation": r"Activation|ELU|LU\d?$|Tanh$|Sigmoid$|Mish$|Softplus$|Swish$",
}


@dataclass
class Call:
    """One call of a module. Its key is made of its parent's, so it is the same in every pass."""

    key: str
    path: str
    parent: Call | None
    # Its output with a meta tensor in place of each tensor, if that can stand in for the call.
    outline: Any = None

    def lineage(self) -> Iterator[Call]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass
class Stage:
    key: str
    name: str
    call: Call
    # `output`, `input`, or the name of a value within the call, such as `k_cache`.
    part: str
    shape: torch.Size
    # What it is computed from, back to the nearest stages.
    flow: Flow
    # The order of its axes in which the first `row_axes` make up the rows.
    axes: tuple[int, ...]
    row_axes: int
    has_token_rows: bool

    @property
    def is_fixed(self) -> bool:
        """Whether it depends on the positions and the config alone, as rope's angles do."""
        return not self.flow.flags & LIVE

    @property
    def is_copy(self) -> bool:
        return is_copy(self.flow)

    def rows(self, value: Tensor) -> Tensor:
        moved = value.reshape(self.shape).permute(self.axes)
        return moved.reshape(moved.shape[: self.row_axes].numel(), -1)

    def category(self, module: Module) -> str:
        if self.part != "output":
            own = {"_cache": "cache", "_rope": "rope"}.get(self.part[1:])
        else:
            own = category_of(module)
        if own or self.is_copy:
            return own or "copy"
        if self.flow.flags & MIXED:
            return "attention"
        if self.flow.keys("choice"):
            return "experts"
        return "projection" if self.flow.keys("weight") else "residual"


@dataclass
class Outline:
    calls: dict[str, Call] = field(default_factory=dict)
    # In the order in which they are computed.
    stages: dict[str, Stage] = field(default_factory=dict)
    # By a module's path, the keys of the calls that call it.
    callers: dict[str, set[str]] = field(default_factory=dict)

    def add(self, call: Call) -> Call:
        self.calls[call.key] = call
        self.callers.setdefault(call.path, set()).add(call.parent.key if call.parent else "")
        return call


def category_of(module: Module) -> str | None:
    name = type(module).__name__
    return next((kind for kind, words in CATEGORIES.items() if re.search(words, name)), None)


def is_copy(flow: Flow) -> bool:
    kinds = [node.kind for node in flow.nodes if node.kind != "passed"]
    return kinds in (["stage"], ["input"])


def layout(value: Tensor, lengths: Sequence[int]) -> tuple[tuple[int, ...], int, bool]:
    """The axes with those of the rows first, their number, and whether a row is a token."""
    axes = list(range(value.ndim))
    long = [axis for axis in axes if value.shape[axis] > 1]
    # With as many heads as tokens, the projection wrote the tokens outermost.
    tokens = [axis for axis in long[:-1] if value.shape[axis] in lengths]
    tokens.sort(key=lambda axis: -value.stride(axis))
    if not tokens and value.ndim == 3 and len(long) == 2 and value.shape[2] in lengths:
        tokens = [2]
    if tokens:
        first = tokens[:1]
    elif value.ndim == 4 and len(long) == 3 and long[0] == 1:
        first = [2, 3]  # A feature map has a row for each pixel.
    else:
        first = long[:-1]
    rows = torch.Size(value.shape[axis] for axis in first).numel()
    if value.numel() < MIN_WIDTH * rows or list(lengths) == [1]:
        return tuple(axes), 0, list(lengths) == [1]
    return (*first, *(axis for axis in axes if axis not in first)), len(first), bool(tokens)


def first_float(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if not isinstance(parts, list | tuple):
        return None
    return next((found for found in map(first_float, parts) if found is not None), None)


def replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    """`output` with `new` in place of `old`."""
    if isinstance(output, dict):
        for key, value in list(output.items()):
            output[key] = replaced(value, old, new)
    elif isinstance(output, list | tuple):
        parts = [replaced(part, old, new) for part in output]
        if any(a is not b for a, b in zip(parts, output, strict=True)):
            return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)
    return new if output is old else output


def pattern_of(name: str) -> str:
    """What a name has in common with its like in other layers."""
    return re.sub(r"(?<![^.])\d+(?![^.#])|(?<=#)\d+", "*", name)
