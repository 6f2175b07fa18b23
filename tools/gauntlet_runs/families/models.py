"""A seeded model of each family: its fixture's settings, in a larger size."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import Module

from fixture_makers import blocks
from oracle.folder import Json
from oracle.trace_hf import DTYPES

VOCABULARY, LAYERS = 211, 4
SIZES = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "no_rope_layers": [1, 0, 1, 0],
    "num_experts": 12,
    "num_local_experts": 12,
    "n_routed_experts": 12,
}
# The text models that are fixtures only inside a wrapper.
WRAPPED = {
    "ministral3": "ministral3-wrapper",
    "qwen3_5-moe": "qwen3_5-moe-wrapper",
    "gemma4-shared": "gemma4-wrapper",
}
TEXT_MODELS: dict[str, tuple[str, Json]] = blocks.DECODERS | {
    "ministral3": ("ministral3", blocks.WRAPPERS[WRAPPED["ministral3"]][1]),
    "qwen3_5-moe": ("qwen3_5_moe_text", blocks.WRAPPERS[WRAPPED["qwen3_5-moe"]][1]),
    "gemma4-shared": ("gemma4_text", blocks.WRAPPERS[WRAPPED["gemma4-shared"]][1]),
}
# Trained heads keep their state for anything from one token to hundreds.
A_LOG = (-6.0, 0.5)


def settings_of(name: str) -> Json:
    own = TEXT_MODELS[name][1]
    settings: Json = copy.deepcopy(own | {key: size for key, size in SIZES.items() if key in own})
    settings.pop("model_type", None)
    if "kv_lora_rank" in own:
        settings["head_dim"] = own["qk_rope_head_dim"]
    if "mrope_section" in own.get("rope_parameters", {}):
        settings["rope_parameters"]["mrope_section"] = [2, 1, 1]
    if "num_kv_shared_layers" in own:
        settings["num_hidden_layers"] = LAYERS + own["num_kv_shared_layers"]
    if "linear_key_head_dim" in own:
        settings["layer_types"] = 3 * ["linear_attention"] + ["full_attention"]
    elif "layer_types" in own:
        settings["layer_types"] = own["layer_types"][:2] * (settings["num_hidden_layers"] // 2)
    return settings


def build(name: str, dtype: str, settings: Json) -> Any:
    config = transformers.AutoConfig.for_model(TEXT_MODELS[name][0], **copy.deepcopy(settings))
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype], **kernels)


@dataclass
class Engine:
    """A model, with the functions of transformers that it replaces while it runs."""

    model: Any
    patches: list[tuple[Any, str, Any]] = field(default_factory=list)
    # The position of the first token of the pass that is running.
    position: int = 0

    @property
    def layers(self) -> list[Any]:
        return list(self.model.model.layers)

    @contextmanager
    def patched(self) -> Iterator[Module]:
        with ExitStack() as undo:
            for holder, name, value in self.patches:
                undo.enter_context(mock.patch.object(holder, name, value))
            yield self.model


@dataclass
class Family:
    """One model. Its checkpoint in `folder` holds its weights rounded to bf16."""

    name: str
    folder: str
    settings: Json
    weights: dict[str, Tensor]
    built: dict[str, Any] = field(default_factory=dict)

    def engine(self, dtype: str, changes: Json | None = None, rounded: bool = True) -> Engine:
        if changes:
            model = build(self.name, dtype, self.settings | changes)
        else:
            if dtype not in self.built:
                self.built[dtype] = build(self.name, dtype, self.settings)
            model = copy.deepcopy(self.built[dtype])
        weights = {key: x.bfloat16() if rounded else x for key, x in self.weights.items()}
        model.load_state_dict(weights)
        return Engine(model.eval())


@cache
def seeded(name: str, seed: int, root: Path) -> Family:
    settings, rng = settings_of(name), np.random.default_rng(seed)
    with torch.no_grad():
        weights = blocks.seed_weights(build(name, "f32", settings), seed).state_dict()
    for key in [key for key in weights if key.endswith("A_log")]:
        weights[key].copy_(torch.tensor(rng.uniform(*A_LOG, weights[key].shape)))
    family = Family(name, f"models/{name}-{seed}", settings, weights)
    family.engine("bf16").model.save_pretrained(root / family.folder)
    return family


@cache
def of_fixture(name: str, root: Path) -> Family:
    """The text model of the fixture that lies beside `root`."""
    fixture = WRAPPED.get(name, name)
    stored = blocks.load(root.parent / fixture).state_dict()
    weights = {key.replace("language_model.", ""): x for key, x in stored.items()}
    settings = {key: x for key, x in TEXT_MODELS[name][1].items() if key != "model_type"}
    wanted = build(name, "f32", settings).state_dict()
    return Family(name, f"../{fixture}", settings, {key: weights[key] for key in wanted})
