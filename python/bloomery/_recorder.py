"""Forward hooks that collect activations, a row for each token."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from bloomery._replay.stages import first_float

# These modules' inputs are recorded too, as they are no other module's output. The last three are
# InternLM2's names.
RECORDED_INPUTS = {
    "o_proj",
    "down_proj",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "wo",
    "w2",
    "ffn_norm",
    "c_proj",
    "ln_2",
}
# A delta net's norm takes a row for each head of each token. Its input is the delta rule's output.
BY_HEAD = ".linear_attn.norm"


class Recorder:
    """Collects each stage's rows over one or more forward passes."""

    def __init__(self, keeps_any_shape: bool = False) -> None:
        # Whether a tensor that has no row for each token is kept as it is.
        self.keeps_any_shape = keeps_any_shape
        self.passes: list[int] = []
        self.calls: Counter[str] = Counter()
        self.rows: dict[str, list[Tensor | None]] = {}
        self.attention: tuple[str, Module] | None = None

    def start_pass(self, tokens: int) -> None:
        self.passes.append(tokens)
        self.calls.clear()

    def add(self, name: str, value: object, token_axis: int = 1) -> None:
        """A module's later calls in one pass are `NAME#2` and so on."""
        self.calls[name] += 1
        if self.calls[name] > 1:
            path = name.removesuffix(".input")
            name = f"{path}#{self.calls[name]}{name.removeprefix(path)}"
        if name.removesuffix(".input").endswith(BY_HEAD) and isinstance(value, Tensor):
            has_rows = value.ndim == 2 and len(value) % max(self.passes[-1], 1) == 0
            value = value.reshape(max(self.passes[-1], 1), -1) if has_rows else value
        rows = as_rows(value, self.passes[-1], token_axis)
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
        if rows is None and is_float and self.keeps_any_shape:
            rows = copied(torch.atleast_1d(value))
        self.rows.setdefault(name, []).append(rows)

    def stages(self) -> dict[str, Tensor]:
        """The stages seen in every pass, as [T, width]."""
        return {
            name: torch.cat(rows)
            for name, rows in self.rows.items()
            if len(rows) == len(self.passes) and all(part is not None for part in rows)
            if len({part.shape[1:] for part in rows if part is not None}) == 1
        }


def as_rows(value: Any, tokens: int, token_axis: int) -> Tensor | None:
    """Copies an activation to [tokens, width], or gives None if it has no row per token."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    if value.ndim == 2:  # MoE blocks fold the batch axis away.
        value = value[None]
    if value.ndim == 3 and value.shape[:2] == (tokens, 1):  # torch.nn.Transformer's order.
        value = value.transpose(0, 1)
    if value.ndim < 3 or value.shape[0] != 1 or value.shape[token_axis] != tokens:
        return None
    rows = value[0].movedim(token_axis - 1, 0).reshape(tokens, -1)
    return copied(rows)


def copied(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def is_traced(model: Module, path: str) -> bool:
    """An expert sees only the tokens routed to it, and an adapter's parts are within its module."""
    parent = model.get_submodule(path.rpartition(".")[0])
    if {"experts", "parametrizations"} & set(path.split(".")) or hasattr(parent, "base_layer"):
        return False
    return "." not in path or is_traced(model, path.rpartition(".")[0])


def token_axis_of(value: Any, tokens: int) -> int:
    """Tells [1, T, H, d] from [1, H, T, d] for a view of a projection's output."""
    if not isinstance(value, Tensor) or value.ndim != 4 or value.shape[2] != tokens:
        return 1
    if value.shape[1] != tokens:
        return 2
    # As many tokens as heads: the projection wrote tokens outermost.
    return 1 if value.stride(1) >= value.stride(2) else 2


def hook_module(recorder: Recorder, undo: ExitStack, name: str, module: Module) -> None:
    def before(_module: Module, args: tuple[Any, ...]) -> None:
        recorder.add(f"{name}.input", args[0] if args else None)

    def after(_module: Module, args: tuple[Any, ...], output: Any) -> None:
        axis = token_axis_of(args[0] if args else None, recorder.passes[-1])
        recorder.add(name, first_float(output), axis)

    if name.endswith(BY_HEAD) or name.rpartition(".")[2] in RECORDED_INPUTS:
        undo.enter_context(module.register_forward_pre_hook(before))
    undo.enter_context(module.register_forward_hook(after))
