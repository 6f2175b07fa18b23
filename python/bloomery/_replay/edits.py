"""Applies the edits that may reproduce a fault. `proposals.py` makes them, as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from .inputs import Inputs
from .loading import Model
from .stages import Stage, first_float, pattern_of, replaced
from .wire import Message

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": functional.silu,
    "GELU": functional.gelu,
    "GELU's tanh approximation": partial(functional.gelu, approximate="tanh"),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": functional.relu,
    "squared ReLU": lambda x: functional.relu(x).square(),
    "a sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def interleaved(x: Tensor, axis: int, size: int, undo: bool = False) -> Tensor:
    """Puts the two halves of each run of `size` side by side, as GGUF does with a head's rows."""
    axis %= x.ndim
    runs = x.unflatten(axis, (-1, size // 2, 2) if undo else (-1, 2, size // 2))
    return runs.transpose(axis + 1, axis + 2).flatten(axis, axis + 2)


WEIGHT_EDITS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "scale": lambda w, value: w * value,
    "fill": lambda w, value: torch.full_like(w, value),
    "shift": lambda w, value: w + value,
    "transpose": lambda w, _: w.mT.reshape(w.shape),
    "untranspose": lambda w, _: w.reshape(w.mT.shape).mT.contiguous(),
    "interleave": lambda w, value: interleaved(w, *value),
    "roll": lambda w, value: w.roll(value[1], value[0]),
    "reorder": lambda w, value: w.index_select(value[0], torch.tensor(value[1], device=w.device)),
}


@dataclass
class Edits:
    edits: list[Message] = field(default_factory=list)
    # The key of the stage that is replayed.
    target: str = ""

    @staticmethod
    def within(
        edits: Sequence[Message], weights: Sequence[str], paths: Sequence[str], stage: Stage
    ) -> Edits:
        """An edit that was made for another layer applies to the like parts of this span."""
        names = {"weight": weights, "module": paths, "attribute": paths, "gain": [stage.name]}
        placed = []
        for edit in edits:
            own, name = names.get(edit["do"]), edit.get("name", "")
            if own is None or name in own or edit.get("other") in own:
                placed.append(edit)
                continue
            for like in (path for path in own if pattern_of(path) == pattern_of(name)):
                moved = edit | {"name": like}
                if "other" in edit:
                    pairs = zip(name.split("."), edit["other"].split("."), strict=False)
                    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
                    parts = like.split(".")[:shared] + edit["other"].split(".")[shared:]
                    moved["other"] = ".".join(parts)
                placed.append(moved)
        return Edits(placed, stage.key)

    def of(self, kind: str, name: str | None = None) -> list[Message]:
        return [e for e in self.edits if e["do"] == kind and name in (None, e.get("name"))]

    def touches(self, path: str) -> bool:
        return any(path in (edit["name"], edit.get("other")) for edit in self.of("weight"))

    def weight(self, model: Model, path: str, value: Tensor) -> Tensor:
        for edit in self.of("weight"):
            if "other" in edit and path in (edit["name"], edit["other"]):
                other = edit["other"] if path == edit["name"] else edit["name"]
                value = model.cache.get(model.sources[other], model.device).clone()
            elif path == edit["name"]:
                value = WEIGHT_EDITS[edit["how"]](value, edit.get("value"))
        return value

    def called(self, path: str, module: Module, forward: Any, args: Any, kwargs: Any) -> Any:
        for edit in self.of("module", path):
            x = first_float([args, kwargs])
            if edit["how"] == "activation":
                return ACTIVATIONS[edit["value"]](x)
            output = forward(*args, **kwargs)
            y = first_float(output)
            if x is None or y is None or (edit["how"] == "skip" and x.shape != y.shape):
                return output
            return replaced(output, y, x.clone() if edit["how"] == "skip" else y * 0)
        return forward(*args, **kwargs)

    def rotated(self, rope: Any, args: Any, kwargs: Any) -> Any:
        for edit in self.of("pairing"):
            size, undo = args[0].shape[-1], edit["value"]
            q, k = (interleaved(x, -1, size, undo) for x in args[:2])
            return tuple(
                interleaved(x, -1, size, not undo) for x in rope(q, k, *args[2:], **kwargs)
            )
        return rope(*args, **kwargs)

    def at_stage(self, stage: Stage, value: Tensor) -> Tensor:
        for edit in self.of("gain", stage.name):
            value = value * edit["value"]
        return value

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        arguments = dict(inputs.arguments)
        for edit in self.of("positions"):
            positions = torch.arange(inputs.lengths[0])
            positions[edit["from"] :] += int(edit["value"])
            arguments["position_ids"] = positions[None]
            # Without a mask, transformers takes a jump for the start of another sequence.
            arguments.setdefault("attention_mask", torch.ones_like(positions)[None])
        return arguments

    @contextmanager
    def applied(self, model: Model) -> Iterator[None]:
        with ExitStack() as undo:
            for edit in self.of("attribute"):
                own = vars(model.modules[edit["name"]])
                undo.callback(own.__setitem__, edit["key"], own[edit["key"]])
                own[edit["key"]] = edit["value"]
            yield
