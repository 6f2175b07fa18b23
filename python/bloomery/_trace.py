"""Runs a model under hooks, and writes what they saw."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from bloomery._recorder import Recorder, first, hook_module


def write(
    model: Module, ids: Sequence[int] | Tensor, path: str | os.PathLike[str], decode: int
) -> dict[str, Tensor]:
    tokens = one_sequence(ids)
    if Path(path).exists() and Path(path).stat().st_size > 0 and not is_trace(path):
        raise ValueError(f"{path} exists and is not a trace")
    if not 0 <= decode < len(tokens):
        last = len(tokens) - 1
        raise ValueError(f"cannot decode {decode} of {len(tokens)} tokens: give 0 to {last}")
    with ExitStack() as undo, torch.no_grad():
        # The model runs in eval mode, as dropout would make the trace random.
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        stages, producer = record(model.eval(), tokens, decode)
    if not stages:
        raise ValueError(f"no module of {type(model).__name__} gives a row for each token")
    stages = {"input_ids": tokens} | stages
    metadata = {
        "format": "1",
        "prefill": str(len(tokens) - decode),
        "producer": producer,
        # safetensors sorts the tensors, and so loses the order in which they were produced.
        "order": json.dumps(list(stages)),
    }
    with tempfile.TemporaryDirectory(prefix=".bloomery-", dir=Path(path).parent) as folder:
        save_file(stages, Path(folder, "new"), metadata)
        Path(folder, "new").replace(path)
    return stages


def is_trace(path: str | os.PathLike[str]) -> bool:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            return "input_ids" in set(file.keys())
    except (OSError, SafetensorError):
        return False


def one_sequence(ids: Sequence[int] | Tensor) -> Tensor:
    tokens = torch.as_tensor(ids)
    if tokens.numel() == 0:
        raise ValueError("the prompt has no tokens")
    if tokens.is_floating_point() or tokens.shape[:-1].numel() != 1 or tokens.min() < 0:
        raise ValueError("the ids must be one sequence of integers, none negative")
    return tokens.reshape(-1).to("cpu", torch.int64, copy=True)


def record(model: Module, ids: Tensor, decode: int) -> tuple[dict[str, Tensor], str]:
    """The stages in the order of their production, and what produced them."""
    library = sys.modules.get("transformers")
    if library is not None and isinstance(model, library.PreTrainedModel):
        from bloomery import _transformers

        if layers := _transformers.find_layers(model):
            return _transformers.record(model, layers, ids, decode), _transformers.producer(model)
    if decode:
        raise ValueError(f"{type(model).__name__} has no KV cache of transformers to decode with")
    return record_modules(model, ids), f"torch {torch.__version__}, {type(model).__name__}"


def record_modules(model: Module, ids: Tensor) -> dict[str, Tensor]:
    recorder = Recorder()
    recorder.passes.append(len(ids))
    device = next((weight.device for weight in model.parameters()), ids.device)
    with ExitStack() as undo:
        for name, module in model.named_modules():
            # An expert sees only the tokens routed to it.
            if name and "experts" not in name.split("."):
                hook_module(recorder, undo, name, module)
        output = model(ids[None].to(device))
    # Not `lm_head`, nor InternLM2's `output`: nothing says that these are logits.
    if "result" not in recorder.rows:
        recorder.add("result", first(getattr(output, "logits", output)))
    return recorder.stages()
