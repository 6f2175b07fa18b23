"""Records an engine's modules, or recomputes each from the recorded ones before it."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from gauntlet_runs.engine import IDS, Values
from gauntlet_runs.families.models import Engine

HEAD, RESULT = "lm_head", "result"
TAPS = {
    "full": r".*",
    "hooks": r"(?!.*(\.input|_cache)$).*",
    "hidden": rf"model\.embed_tokens|model\.layers\.\d+|{RESULT}",
    "layers": r"model\.layers\.\d+",
}
WITH_INPUT = ("o_proj", "out_proj", "down_proj")


def is_stage(name: str, module: Module, model: Any) -> bool:
    """Containers repeat their last module. kv_b_proj runs on the whole cache at every step."""
    parent, _, last = name.rpartition(".")
    if last == "experts":
        return any(
            re.search("shared|router$", key)
            for key, _ in model.get_submodule(parent).named_children()
        ) and not hasattr(module, "limit")
    is_leaf = next(module.children(), None) is None
    has_stage = hasattr(module, "weight") or "Norm" in type(module).__name__
    is_block = last == "mlp" or parent == "model.layers"
    return is_block or (is_leaf and has_stage and last not in ("conv1d", "kv_b_proj"))


def whole_cache(model: Any) -> Any:
    """One that keeps the rows outside a window too."""
    cache, kinds = transformers.DynamicCache(config=model.config), transformers.cache_utils
    cache.layers = [
        kinds.DynamicLayer() if type(layer) is kinds.DynamicSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    return cache


def run(engine: Engine, ids: Tensor, passes: Sequence[int], given: Values | None = None) -> Values:
    """Each stage as [tokens, width], in order. Later stages read those that are `given` in place of
    their own. A fault's hooks come after these, so they change only what is read."""
    rows: dict[str, list[Tensor]] = {}
    tokens = slice(0, 0)

    def keep(name: str, value: Tensor) -> Tensor:
        rows.setdefault(name, []).append(value.reshape(tokens.stop - tokens.start, -1).clone())
        if given is None or name not in given:
            return value
        return given[name][tokens].to(value.dtype, copy=True).reshape(value.shape)

    def after(name: str, _module: Module, _args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (keep(name, output[0]), *output[1:])
        return keep(name, output)

    def before(name: str, _module: Module, args: Any) -> Any:
        if name.endswith("o_proj"):
            read_cache(name.removesuffix(".o_proj"))
        return (keep(f"{name}.input", args[0]),)

    def read_cache(attention: str) -> None:
        for layer in cache.layers[int(attention.split(".")[2]) :][:1]:
            if layer.keys is not None:
                for half, held in (("k", layer.keys), ("v", layer.values)):
                    keep(f"{attention}.{half}_cache", held[0, :, tokens].transpose(0, 1))

    with engine.patched() as model, ExitStack() as undo, torch.no_grad():
        for name, module in model.named_modules():
            if is_stage(name, module, model):
                undo.enter_context(module.register_forward_hook(partial(after, name), prepend=True))
            if name.endswith(WITH_INPUT):
                undo.enter_context(module.register_forward_pre_hook(partial(before, name)))
        cache = whole_cache(model)
        for count in passes:
            engine.position, tokens = tokens.stop, slice(tokens.stop, tokens.stop + count)
            keep(RESULT, model(ids[None, tokens], past_key_values=cache, use_cache=True).logits)
    return {IDS: ids} | {name: torch.cat(parts) for name, parts in rows.items()}


def tapped(values: Values, taps: str) -> Values:
    return {name: x for name, x in values.items() if name == IDS or re.fullmatch(TAPS[taps], name)}


def stages_of(name: str) -> list[str]:
    """What bloomery calls the stages in a recorded tensor."""
    parent, _, last = name.rpartition(".")
    parts = {"in_proj_qkvz": ("qkv", "z"), "in_proj_ba": ("b", "a")}.get(last)
    if parts:
        return [f"{parent}.in_proj_{part}" for part in parts]
    return [HEAD if name == RESULT else name]
