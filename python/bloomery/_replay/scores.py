"""Runs a whole causal model under the edits of `logprobs/edit.rs`, to judge log-probabilities."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import inputs
from .edits import Edits
from .loading import Model
from .noise import Noise, Numerics
from .operations import Operations
from .running import Pass
from .settings import Setting, Variants
from .stages import Outline, first_float
from .wire import Message, Refusal

# The keys of a config that each kind of edit changes.
KEYS = {
    "theta": re.compile(r"rope_theta$"),
    "eps": re.compile(r"norm_eps|layer_?norm_epsilon$"),
    "activation": re.compile(r"^(hidden_act|hidden_activation|activation_function)$"),
    "window": re.compile(r"^sliding_window$"),
    "rope": re.compile(r"^rope_type$"),
}
EXPERTS = re.compile(r"experts|^moe_")
TRAINED = "original_max_position_embeddings"
# Each takes a run of the model.
MAX_KEYS = 12


@dataclass(frozen=True)
class LayerNumerics(Numerics):
    """Quantizers spare the embedding and the head, or give them more bits."""

    def is_quantized(self, model: Model, path: str) -> bool:
        return bool(re.search(r"\.\d+\.", path)) and super().is_quantized(model, path)


class Scorer:
    def __init__(self, model: Model, tick: Callable[[], None]) -> None:
        self.model, self.tick, self.variants = model, tick, Variants(model)

    def named(self, kind: str) -> list[Setting]:
        # Layers with a window may have a rope of their own.
        own = (each for each in self.variants.settings if "sliding_attention" not in each.path)
        return [each for each in own if KEYS[kind].search(each.path[-1]) and each.value]

    @cached_property
    def keys(self) -> list[tuple[Setting, Any]]:
        """Other keys, each with the value that an engine has if it ignores the key."""
        found = []
        for each in self.variants.settings:
            if any(pattern.search(each.path[-1]) for pattern in KEYS.values()):
                continue
            if isinstance(each.value, bool):
                found += [(each, each.default)] * (each.value != each.default)
            elif isinstance(each.value, float):
                neutral = None if "cap" in each.name else 1.0
                found += [(each, neutral)] * (each.value != neutral)
        return found[:MAX_KEYS]

    def editable(self) -> Message:
        def first(kind: str) -> Any:
            return next((each.value for each in self.named(kind)), None)

        vocabulary = getattr(inputs.embedding_of(self.model), "num_embeddings", None)
        config = self.model.config and self.model.config.get_text_config()
        if vocabulary is None or getattr(config, "is_encoder_decoder", True):
            raise self.refusal()
        context = getattr(config, "max_position_embeddings", None)
        context = context if isinstance(context, int) and context > 0 else None
        activation = str(first("activation") or "")
        return {
            "vocabulary": vocabulary,
            "context": context,
            "positions": None if first("theta") else context,
            "theta": first("theta"),
            "has_rope_scaling": first("rope") not in (None, "default"),
            "eps": first("eps"),
            "attention_scale": next((scale for _, scale in scales(self.model)), None),
            "window": first("window"),
            "activation": activation,
            "other_activations": other_activations(activation),
            "keys": [
                [key.name, json.dumps(value), json.dumps(key.value)] for key, value in self.keys
            ],
            "has_choices": any(EXPERTS.search(each.name) for each in self.variants.settings),
        }

    def refusal(self) -> Refusal:
        return Refusal(
            f"{type(self.model.module).__name__} gives no logits for each token",
            "this needs a causal language model; `bloomery diff` takes a trace of any other",
        )

    def changes(self, kind: str, value: float) -> Iterator[tuple[tuple[str, ...], Any]]:
        """What an edit changes in the config."""
        if kind in ("theta", "eps"):
            yield from ((each.path, value) for each in self.named(kind))
        elif kind == "activation":
            for each in self.named(kind):
                yield each.path, other_activations(each.value)[int(value)]
        elif kind == "key":
            key, ignored = self.keys[int(value)]
            yield key.path, ignored
        elif kind == "no-scaling":
            yield from ((each.path, "default") for each in self.named("rope"))
        elif kind == "yarn":
            for each in self.named("rope"):
                context = self.model.config.get_text_config().max_position_embeddings
                yield each.path, "yarn"
                yield (*each.path[:-1], "factor"), value
                yield (*each.path[:-1], TRAINED), context
        elif kind == "yarn-length":
            yield from (((*each.path[:-1], TRAINED), int(value)) for each in self.named("rope"))

    def score(self, request: Message) -> list[Tensor]:
        """The logits of the request's rows, unless the model's code refuses its edits."""
        if not request["edits"]:
            return [self.logits(request, {})]
        with suppress(Exception):  # A model refuses a setting with errors of any type.
            return [self.logits(request, {e["kind"]: e["value"] for e in request["edits"]})]
        return []

    def logits(self, request: Message, edits: dict[str, float]) -> Tensor:
        changes = [change for kind, value in edits.items() for change in self.changes(kind, value)]
        model = self.variants.under([{"do": "config", "path": p, "value": v} for p, v in changes])
        ids = torch.tensor(request["ids"])
        given = inputs.for_model(model, {inputs.IDS: ids}, request["prefill"], False)
        if "window" in edits:
            given.arguments["attention_mask"] = mask(len(ids), int(edits["window"]))
        own: list[Message] = []
        if "pairing" in edits:
            own.append({"do": "pairing", "value": edits["pairing"] == 0})
        if factor := edits.get("attention-scale"):
            change = {"do": "attribute", "key": "scaling"}
            own += [change | {"name": at, "value": factor * scale} for at, scale in scales(model)]
        numerics = request["numerics"] and request["numerics"] | {"same_weights": frozenset()}
        noise = numerics and Noise(LayerNumerics(**numerics), 0, frozenset())
        operations = Operations(self.tick, noise=noise)
        with ExitStack() as undo:
            for module in model.modules.values() if "linear" in edits else ():
                slower = {
                    name: value / edits["linear"]
                    for name, value in module._buffers.items()
                    if name.endswith("inv_freq")
                }
                undo.enter_context(mock.patch.dict(module._buffers, slower))
            output = Pass(model, given, Outline(), operations, lambda *_: None, Edits(own)).run()
        logits = first_float(output)
        if logits is None or logits.shape[:-1] != (1, len(ids)):
            raise self.refusal()
        return logits[0, request["rows"]]


def other_activations(own: str) -> list[str]:
    """GELU and its approximations are too alike to count as several."""
    return [name for name in ("silu", "gelu", "relu") if own and name not in own]


def scales(model: Model) -> Iterator[tuple[str, float]]:
    for path, module in model.modules.items():
        if isinstance(scale := vars(module).get("scaling"), float):
            yield path, scale


def mask(tokens: int, window: int) -> Tensor:
    """transformers takes a mask of four axes as it is, in every layer."""
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    is_seen = (distance >= 0) & (distance < (window or tokens))
    return torch.where(is_seen, 0, torch.finfo(torch.float32).min)[None, None]
