"""Every stage of a transformers causal language model, with rope and the KV cache."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from bloomery._recorder import Recorder, as_rows, hook_module, is_traced

# What a Llama layer yields. Other families with its first norm are reported against this list.
LAYER_STAGES = (
    "input_layernorm",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.q_rope",
    "self_attn.k_rope",
    "self_attn.k_cache",
    "self_attn.v_cache",
    "self_attn.o_proj.input",
    "self_attn.o_proj",
    "post_attention_layernorm.input",
    "post_attention_layernorm",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj.input",
    "mlp.down_proj",
    "mlp",
)
ATTENTION_NAMES = {"self_attn", "attention", "attn"}
# The arguments in which recurrent models take their state.
RECURRENT_STATES = ("cache_params", "state")
MLP_NAMES = {"mlp", "feed_forward", "block_sparse_moe"}


def hook_rope(recorder: Recorder, undo: ExitStack, attentions: dict[str, Module]) -> None:
    """Rope is a function and takes no hook, so it is wrapped where the model's code finds it."""

    def wrap(rope: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(rope.forward if isinstance(rope, Module) else rope)

        def recorded(*args: Any, **kwargs: Any) -> Any:
            rotated = rope(*args, **kwargs)
            if recorder.attention is None or not isinstance(rotated, tuple) or len(rotated) != 2:
                return rotated
            name, attention = recorder.attention
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            axis = 1 if call.arguments.get("unsqueeze_dim") == 2 else 2
            for stage, value in zip(("q_rope", "k_rope"), rotated, strict=True):
                # Some families pass only the rotary slice of each head, which is not the stage.
                if value.ndim == 4 and value.shape[3] == getattr(attention, "head_dim", None):
                    recorder.add(f"{name}.{stage}", value, axis)
            return rotated

        return recorded

    names = {module: name for name, module in attentions.items()}

    def enter(module: Module, _args: object) -> None:
        recorder.attention = (names[module], module)

    def leave(*_: object) -> None:
        recorder.attention = None

    for module in names:
        undo.enter_context(module.register_forward_pre_hook(enter))
        undo.enter_context(module.register_forward_hook(leave))
    for source in {sys.modules[type(module).__module__] for module in names}:
        if rope := getattr(source, "apply_rotary_pos_emb", None):
            undo.enter_context(mock.patch.object(source, "apply_rotary_pos_emb", wrap(rope)))


def find_layers(model: Module) -> str | None:
    """The path of the list of layers, if the model is a decoder with no head but one for tokens."""
    is_causal = any(getattr(module, "is_causal", False) for module in model.modules())
    is_decoder = model.can_generate() or (is_causal and model.base_model is model)
    if not is_decoder or getattr(model.config, "is_encoder_decoder", False):
        return None
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return str(name)
    return None


def hook_model(recorder: Recorder, undo: ExitStack, model: Module, layers: str) -> list[str | None]:
    """Installs every hook, and returns the path of each layer's attention module."""
    decoder = layers.rpartition(".")[0]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    attentions: dict[str, Module] = {}
    by_layer: list[str | None] = [None] * len(model.get_submodule(layers))
    for name, module in model.named_modules():
        parent = name.rpartition(".")[0]
        has_weights = next(module.parameters(hasattr(module, "base_layer")), None) is not None
        in_layer = re.fullmatch(rf"{re.escape(layers)}\.(\d+)\.(.+)", name)
        if in_layer is None:
            wanted = module in ends or parent == layers or (parent == decoder and has_weights)
        elif in_layer[2] in ATTENTION_NAMES:
            attentions[name] = module
            by_layer[int(in_layer[1])] = name
            wanted = False
        else:
            wanted = in_layer[2] in MLP_NAMES or has_weights
        if wanted and is_traced(model, name):
            hook_module(recorder, undo, name, module)
    hook_rope(recorder, undo, attentions)
    return by_layer


def whole_cache(model: Module) -> Any:
    """A cache that evicts nothing, or None where the model's own already keeps every token.

    A sliding-window cache drops the rows we want to read back. The mask still applies the window.
    """
    cache = transformers.DynamicCache(config=model.config)
    kinds = transformers.cache_utils
    sliding = [type(layer) is kinds.DynamicSlidingWindowLayer for layer in cache.layers]
    if not any(sliding):
        return None
    cache.layers = [
        kinds.DynamicLayer() if slides else layer
        for layer, slides in zip(cache.layers, sliding, strict=True)
    ]
    return cache


def read_cache(cache: Any, attentions: Sequence[str | None], tokens: int) -> dict[str, Tensor]:
    stages = {}
    for name, layer in zip(attentions, getattr(cache, "layers", ()), strict=False):
        for stage, field in (("k_cache", "keys"), ("v_cache", "values")):
            rows = as_rows(getattr(layer, field, None), tokens, token_axis=2)
            if name is not None and rows is not None:
                stages[f"{name}.{stage}"] = rows
    return stages


def with_cache(stages: dict[str, Tensor], cache: dict[str, Tensor]) -> dict[str, Tensor]:
    """The cache is read last, but it was written before its attention's output projection ran."""
    order = list(stages)
    for name in cache:
        attention = name.rpartition(".")[0]
        own = [stage for stage in stages if stage.startswith(f"{attention}.")]
        later = [stage for stage in own if stage.endswith(".input")] or own[-1:]
        order.insert(order.index(later[0]) if later else len(order), name)
    both = stages | cache
    return {name: both[name] for name in order}


def report_gaps(stages: dict[str, Tensor], seen: Sequence[str], layers: str, count: int) -> None:
    expected = [f"{layers}.{n}.{stage}" for n in range(count) for stage in LAYER_STAGES]
    if expected[0] not in stages:
        expected = []
    missing = [name for name in (*expected, *seen) if name not in stages]
    kinds = dict.fromkeys(re.sub(rf"^{re.escape(layers)}\.\d+\.", "", name) for name in missing)
    if kinds:
        names = ", ".join(kinds)
        print(f"note: left out, as they cannot be recorded: {names}", file=sys.stderr)


def record(model: Module, layers: str, ids: Tensor, decode: int) -> dict[str, Tensor]:
    vocabulary = model.config.get_text_config().vocab_size
    if ids.max() >= vocabulary:
        raise ValueError(f"id {int(ids.max())} is outside the vocabulary of {vocabulary}")
    recorder = Recorder()
    accepted = inspect.signature(model.forward).parameters
    state = next((name for name in RECURRENT_STATES if name in accepted), "past_key_values")
    cache = whole_cache(model)
    with ExitStack() as undo:
        attentions = hook_model(recorder, undo, model, layers)
        for step in ids.split([len(ids) - decode] + [1] * decode):
            if recorder.passes and cache is None:
                raise ValueError(f"{type(model).__name__} returns no KV cache to decode with")
            recorder.start_pass(len(step))
            output = model(step[None].to(model.device), **{state: cache}, use_cache=True)
            recorder.add("result", getattr(output, "logits", None))
            cache = getattr(output, state, None)

    stages = with_cache(recorder.stages(), read_cache(cache, attentions, len(ids)))
    report_gaps(stages, list(recorder.rows), layers, len(attentions))
    return stages


def producer(model: Module) -> str:
    return (
        f"transformers {transformers.__version__}, {str(model.dtype).removeprefix('torch.')}, "
        f"{model.config._attn_implementation} attention, {model.device.type}"
    )
