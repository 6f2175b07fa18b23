"""Builds a tiny random model, and records it with bare forward hooks."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AutoModelForCausalLM

MAX_VALUES = 5_000_000
EMBEDDING_STD = 0.5


def build(config: Any, dtype: Any) -> Module:
    return AutoModelForCausalLM.from_config(
        copy.deepcopy(config), dtype=dtype, experts_implementation="eager", trust_remote_code=False
    ).eval()


def matrices(model: Module) -> dict[str, Tensor]:
    # Mamba's `A_log` has two axes, but holds decay rates.
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and weight.squeeze().ndim >= 2 and "A_log" not in name
    }


def random_pair(config: Any, seed: int) -> tuple[Module, Module]:
    """The same model in f32 and in bf16."""
    with torch.device("meta"):
        outline = build(config, torch.float32)
    values = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if values > MAX_VALUES:
        raise ValueError(f"it still has {values:,} values")

    torch.manual_seed(seed)
    reference = build(config, torch.float32)
    tables = {id(m.weight) for m in reference.modules() if isinstance(m, torch.nn.Embedding)}
    # With the usual 0.02, a block this narrow would add almost nothing to the residual stream.
    for weight in matrices(reference).values():
        weight.data.normal_(std=EMBEDDING_STD if id(weight) in tables else weight.shape[-1] ** -0.5)
    # `.to(bfloat16)` would round the rope frequencies too.
    engine = build(config, torch.bfloat16)
    engine.load_state_dict(reference.state_dict())
    return reference, engine


def first_float(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = output if isinstance(output, list | tuple) else ()
    return next((tensor for tensor in map(first_float, parts) if tensor is not None), None)


def record(model: Module, ids: Tensor, with_result: bool = False) -> dict[str, Tensor]:
    """Each module's output as it comes. A module that runs twice keeps its last."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: Module, _args: object, output: Any) -> None:
        if (tensor := first_float(output)) is not None:
            outputs.pop(name, None)
            outputs[name] = tensor.clone(memory_format=torch.contiguous_format)

    # A few architectures draw random numbers even in eval mode.
    torch.manual_seed(0)
    with ExitStack() as undo, torch.no_grad():
        for name, module in model.named_modules():
            if name or with_result:
                undo.enter_context(module.register_forward_hook(partial(keep, name or "result")))
        model(input_ids=ids, use_cache=False)
    return outputs
