"""Proposes edits to a failing span. bloomery fits their numbers, and confirms or rejects each.

A proposal has a cause's `kind`, an `edit` and a `detail`. With `fit`, the edit's `value` is to be
found, and takes the place of `{}` in the detail. One with no edit is a suspicion.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .edits import ACTIVATIONS
from .inputs import embedding_of, parameters_of
from .replay import Replay
from .settings import Setting
from .stages import Stage, category_of, pattern_of
from .wire import Message

# The cause that a wrong setting is, by its name. The first that matches counts.
CAUSES_BY_NAME = {
    "rope-theta": r"theta$|rotary.*base|rope.*base",
    "rope-scaling": r"rope|rotary",
    "norm-eps": r"eps(ilon)?$",
    "sliding-window": r"window|layer_types|attention_chunk",
    "soft-cap": r"soft_?cap",
    "activation": r"(_act|act_fn|activation(_function|_fn)?)$",
    "attention-scale": r"attention_multiplier|pre_attn_scalar|scale_attn|^(softmax_)?scal(ing|e)$",
    "residual": r"residual",
    "expert-routing": r"top_?k|per_tok|n_group|scoring|moe_k$",
    "scale-factor": r"scal(e|ing)|multiplier",
}
OTHER_SETTING = "config-key"
ACTIVATION_KEYS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2", "quick_gelu")
# A fitted number is sought within this factor of the model's, and for some causes further.
RANGE = 100.0
RANGES = {"norm-eps": (1e-9, 1.0), "rope-theta": (10.0, 1e9)}
# The layers nearest to a weight's own that it is exchanged with.
OTHER_LAYERS = 8
# No cap this large changes a value.
NO_CAP = 1e9
# Fitting a permutation takes a distance for each pair of rows.
MAX_PERMUTED_ROWS = 1 << 14
MAX_POSITION_SHIFT = 4


@dataclass
class Proposer:
    replay: Replay
    stage: Stage
    # The edits that the span has already.
    base: Sequence[Message]
    # Whether the model is the engine, so that an edit undoes its fault.
    undoing: bool
    # Two outputs have nothing in common under this cosine.
    unrelated_cosine: float

    @cached_property
    def expected(self) -> Tensor:
        return self.replay.output(self.stage, self.base)

    @cached_property
    def recorded(self) -> Tensor:
        return self.replay.bound.values[self.stage.key]

    def output(self, edit: Message) -> Tensor | None:
        try:
            return self.replay.output(self.stage, [*self.base, edit])
        except Exception:  # The model's code may refuse an edit with an error of any type.
            return None

    def changes(self, edit: Message) -> bool:
        output = self.output(edit)
        return output is not None and not torch.equal(output, self.expected)

    def as_if(self, claim: str, own: str = "") -> str:
        if self.undoing:
            claim = f"the engine would match the reference if {claim}"
            return claim + (f"; the engine's is {own}" if own else "")
        return f"the engine behaves as if {claim}" + (f"; the model's is {own}" if own else "")

    def quick(self) -> Iterator[Message]:
        model, paths = self.replay.model, self.replay.paths(self.stage)
        gain = {"do": "gain", "name": self.stage.name}
        yield fitted(
            "scale-factor", gain, self.as_if(f"`{self.stage.name}` were multiplied by {{}}"), 1
        )
        for path in self.replay.weights(self.stage):
            yield from self.of_weight(path)
        for path in paths:
            yield from self.of_module(path)
            yield from self.of_attributes(path)
        # No config key reaches into PyTorch's own products and lookups.
        plain = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d)
        if any(type(model.modules[path]) not in plain for path in paths):
            yield from self.of_config()
        yield from self.of_positions()

    def thorough(self) -> Iterator[Message]:
        for path in self.replay.weights(self.stage):
            yield from self.of_other_layers(path)
        yield from self.unrelated_weights()

    def of_config(self) -> Iterator[Message]:
        variants = self.replay.variants
        # A live model may have been changed since it was built.
        same = self.output({"do": "config", "path": [], "value": None})
        if not variants.settings or same is None or not torch.allclose(same, self.expected):
            return
        for setting in variants.settings:
            if type(setting.value) is int and variants.is_size(setting):
                continue
            edit = {"do": "config", "path": setting.path}
            yield from self.of_setting(setting, edit, f"`{setting.name}`", is_key=True)

    def of_attributes(self, path: str) -> Iterator[Message]:
        model = self.replay.model
        for key, value in vars(model.modules[path]).items():
            is_setting = type(value) is float or (type(value) is bool and model.config is None)
            if is_setting and not re.search(r"^_|^training$|^inplace$|drop|^p$", key):
                edit = {"do": "attribute", "name": path, "key": key}
                name = f"`{key}` of `{path}`" if path else f"`{key}`"
                yield from self.of_setting(Setting((key,), value, value), edit, name, is_key=False)

    def of_setting(
        self, setting: Setting, edit: Message, name: str, is_key: bool
    ) -> Iterator[Message]:
        value, tokens = setting.value, max(self.replay.survey.inputs.lengths, default=0)
        kind = next(
            (kind for kind, words in CAUSES_BY_NAME.items() if re.search(words, setting.name)),
            OTHER_SETTING,
        )
        is_count = type(value) is int and kind in ("sliding-window", "expert-routing")
        is_number = type(value) is float or (
            type(value) is int and kind != OTHER_SETTING and not is_count
        )
        is_number = is_number and 0 < value < NO_CAP
        others: list[Any] = [setting.default]
        if type(value) is bool:
            others.append(not value)
        elif is_number:
            # Where the number has no effect here, no value of it has.
            if not any(self.changes(edit | {"value": end}) for end in range_of(kind, value)):
                return
            others += {
                "norm-eps": [1e-5, 1e-6, 1e-12],
                "rope-theta": [1e4],
                "soft-cap": [NO_CAP],
            }.get(kind, [1.0])
        elif kind == "sliding-window" and is_count:
            others = [tokens + value]
        elif isinstance(value, str) and kind == "activation":
            others += ACTIVATION_KEYS
        elif setting.path[-1] == "rope_type":
            others.append("default")
        elif isinstance(value, list):
            others = [[item] * len(value) for item in value if isinstance(item, int | str)]

        def detail(shown: str) -> str:
            return self.as_if(f"{name} were {shown}", shown_as(value))

        found = []
        for text in dict.fromkeys(json.dumps(other, default=str) for other in others):
            if (other := json.loads(text)) == value or "Infinity" in text or "NaN" in text:
                continue
            is_off = other == NO_CAP or (kind == "sliding-window" and is_count)
            if is_number or self.changes(edit | {"value": other}):
                found.append(
                    proposal(
                        kind,
                        edit | {"value": other},
                        detail("unset" if is_off else shown_as(other)),
                    )
                )
        if is_number:
            found.append(fitted(kind, edit, detail("{}"), value))
        elif is_count and self.changes(
            edit | {"value": max(value - 1, 1) if kind == "expert-routing" else 1}
        ):
            most = tokens if kind == "sliding-window" else 2 * value
            found.append(proposal(kind, edit, detail("{}")) | {"whole": [1, most]})
        for each in found:
            yield each | {"is_key": is_key}

    def of_weight(self, path: str) -> Iterator[Message]:
        model = self.replay.model
        shape, edit = model.sources[path].shape, {"do": "weight", "name": path}
        owner = model.modules[path.rpartition(".")[0]]
        is_bias = "bias" in path.rpartition(".")[2]

        def making(kind: str, how: str, value: Any, claim: str) -> Message:
            return proposal(
                kind, edit | {"how": how, "value": value}, self.as_if(f"`{path}` were {claim}")
            )

        claim = self.as_if(f"`{path}` were multiplied by {{}}")
        yield fitted(
            "missing-bias" if is_bias else "scale-factor", edit | {"how": "scale"}, claim, 1
        )
        yield making("missing-bias" if is_bias else "unloaded-weight", "fill", 0.0, "all zeros")
        if len(shape) == 1 and not is_bias:
            yield making("unloaded-weight", "fill", 1.0, "all ones, as before it is loaded")
            if category_of(owner) == "norm":
                yield making("norm-offset", "shift", 1.0, "larger by 1")
                yield making("norm-offset", "shift", -1.0, "smaller by 1")
        if len(shape) in (2, 3) and min(shape[-2:]) > 1:
            yield making("transposed-weight", "transpose", None, "transposed")
            if shape[-1] != shape[-2]:
                yield making(
                    "transposed-weight", "untranspose", None, "read with its axes exchanged"
                )
            for axis in range(len(shape) - 2, len(shape)):
                if shape[axis] % 2 == 0 and re.search(r"gate_up|fc1|input_linear|w12|c_fc", path):
                    half, kind = shape[axis] // 2, "swapped-projections"
                    yield making(kind, "roll", [axis, half], "fused with its halves exchanged")
                    for undo in (False, True):
                        yield making(
                            kind,
                            "interleave",
                            [axis, 2 * half, undo],
                            "fused in another order of its two parts",
                        )
        if len(shape) == 3 and "expert" in path:
            for shift in (1, -1):
                yield making(
                    "expert-order", "roll", [0, shift], f"shifted by {shift} along its experts"
                )
        parent = model.modules[path.rpartition(".")[0].rpartition(".")[0]]
        size = getattr(parent, "head_dim", None)
        if isinstance(size, int) and size % 2 == 0 and shape and shape[0] % size == 0:
            for undo in (False, True):
                yield making(
                    "head-permutation",
                    "interleave",
                    [0, size, undo],
                    "reordered within each head, as between GGUF and Hugging Face",
                )
        if (order := self.permutation(path)) is not None:
            kind = "head-permutation" if size and len(shape) > 1 else "permuted-weight"
            yield making(kind, "reorder", order, "permuted") | {"params": len(order[1])}

        layer = re.match(r".*?\.\d+\.|", path)
        table = next((p for p, m in model.modules.items() if m is embedding_of(model)), None)
        for other, source in model.sources.items():
            if other == path or source.shape != shape or source is model.sources[path]:
                continue
            if other == f"{table}.weight":
                claim = self.as_if(f"`{path}` were the embedding")
                yield proposal("tied-head", edit | {"other": other}, claim)
            elif (
                layer
                and layer[0]
                and other.startswith(layer[0])
                and pattern_of(other) != pattern_of(path)
            ):
                claim = self.as_if(f"`{path}` were `{other}`")
                yield proposal("swapped-projections", edit | {"other": other}, claim)

    def permutation(self, path: str) -> tuple[int, list[int]] | None:
        """The axis and the order of a weight's rows, if they are the columns of this very stage."""
        model, shape = self.replay.model, self.replay.model.sources[path].shape
        width = self.expected.shape[1] if self.stage.row_axes else self.stage.shape[-1:].numel()
        expected, recorded = (x.reshape(-1, width) for x in (self.expected, self.recorded))
        if (
            path.rpartition(".")[0] != self.stage.call.path
            or width not in shape
            or width > MAX_PERMUTED_ROWS
        ):
            return None
        edit = {"do": "weight", "name": path, "how": "fill"}
        if (zero := self.output(edit | {"value": 0.0})) is None:
            return None
        zero = zero.reshape(-1, width)
        if len(shape) == 1:
            if (one := self.output(edit | {"value": 1.0})) is None:
                return None
            one = one.reshape(-1, width)
            shown = ((recorded - zero) * (one - zero)).sum(0) / (one - zero).square().sum(0)
            own = model.cache.get(model.sources[path], model.device).cpu()
            order = own.argsort()[shown.argsort().argsort()]
        else:
            order = torch.cdist((recorded - zero).T, (expected - zero).T).argmin(1)
        if len(order.unique()) < width or torch.equal(order, torch.arange(width)):
            return None
        is_conv1d = type(model.modules[self.stage.call.path]).__name__ == "Conv1D"
        return (len(shape) - 1 if is_conv1d or shape[0] != width else 0), order.tolist()

    def of_other_layers(self, path: str) -> Iterator[Message]:
        sources = self.replay.model.sources
        like = [
            p
            for p in sources
            if pattern_of(p) == pattern_of(path) and sources[p].shape == sources[path].shape
        ]
        # The first layer's is the likeliest, and then a neighbour's.
        others = sorted(
            like, key=lambda p: 0 if p == like[0] else abs(like.index(p) - like.index(path))
        )
        for other in [other for other in others if other != path][:OTHER_LAYERS]:
            edit = {"do": "weight", "name": path, "other": other}
            is_expert = path.partition("experts")[0] == other.partition("experts")[0]
            kind = "expert-order" if is_expert else "wrong-layer-weight"
            yield proposal(kind, edit, self.as_if(f"`{path}` were `{other}`"))

    def unrelated_weights(self) -> Iterator[Message]:
        """Random weights cannot be reproduced, but the trace then holds nothing of the model's."""
        lost = []
        for path in self.replay.weights(self.stage):
            zero = self.output({"do": "weight", "name": path, "how": "fill", "value": 0.0})
            if zero is None or len(self.replay.model.sources[path].shape) < 2:
                continue
            own, shown = (self.expected - zero).flatten(), (self.recorded - zero).flatten()
            cosine = float(own @ shown / (own.norm() * shown.norm()))
            if abs(cosine) < self.unrelated_cosine:
                lost.append(f"`{path}`")
        if lost:
            names = lost[0] if len(lost) == 1 else f"one of {', '.join(lost)}"
            detail = f"the engine's {names} is unrelated to the reference's, as if it were random"
            yield {"kind": "unloaded-weight", "detail": detail}

    def of_module(self, path: str) -> Iterator[Message]:
        category, edit = (
            category_of(self.replay.model.modules[path]),
            {"do": "module", "name": path},
        )
        if not path:
            return
        kind = {"norm": "missing-norm", "activation": "activation"}.get(
            category or "", "skipped-module"
        )
        yield proposal(kind, edit | {"how": "skip"}, self.as_if(f"`{path}` were skipped"))
        if category is None and any(self.replay.model.modules[path].children()):
            yield proposal(kind, edit | {"how": "zero"}, self.as_if(f"`{path}` added nothing"))
        for name in ACTIVATIONS if category == "activation" else ():
            yield proposal(
                kind,
                edit | {"how": "activation", "value": name},
                self.as_if(f"`{path}` were {name}"),
            )

    def of_positions(self) -> Iterator[Message]:
        inputs, members = self.replay.survey.inputs, self.replay.spans[self.stage.key]
        modules = self.replay.model.modules
        categories = {member.category(modules[member.call.path]) for member in members}
        if any(member.part.endswith("_rope") for member in members):
            for undo in (False, True):
                yield proposal(
                    "rope-pairing",
                    {"do": "pairing", "value": undo},
                    self.as_if(
                        "rope paired adjacent dimensions for a head's halves, or the reverse"
                    ),
                )
        takes_positions = "position_ids" in parameters_of(self.replay.model.module)
        if (
            categories & {"rope", "embedding"}
            and takes_positions
            and "position_ids" not in inputs.arguments
            and inputs.lengths
        ):
            for start in {0, inputs.prefill or 0}:
                claim = "each decoded token's position" if start else "every position"
                edit = {"do": "positions", "from": start}
                limits = [-start, max(start, MAX_POSITION_SHIFT)]
                yield proposal("position-offset", edit, self.as_if(f"{claim} were off by {{}}")) | {
                    "whole": limits
                }


def proposal(kind: str, edit: Message, detail: str) -> Message:
    return {"kind": kind, "edit": edit, "detail": detail}


def range_of(kind: str, near: float) -> tuple[float, float]:
    low, high = RANGES.get(kind, (near, near))
    return min(low, near / RANGE), max(high, near * RANGE)


def fitted(kind: str, edit: Message, detail: str, near: float) -> Message:
    low, high = range_of(kind, near)
    fit = {"low": low, "high": high, "near": near}
    return proposal(kind, edit, detail) | {"fit": fit}


def shown_as(value: Any) -> str:
    if isinstance(value, list) and len(set(map(str, value))) == 1:
        return f"{shown_as(value[0])} throughout"
    if isinstance(value, list):
        return "mixed"
    return f"{value:.8g}" if type(value) is float else json.dumps(value, default=str)
