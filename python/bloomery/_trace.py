"""Runs a model under hooks, and writes what they saw."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from bloomery._recorder import Recorder, copied, hook_module, is_traced
from bloomery._replay.loading import unwrapped
from bloomery._replay.stages import first_float

IDS = "input_ids"
Ids: TypeAlias = Sequence[int] | Tensor | Mapping[str, Any] | None


def write(
    model: Module, ids: Ids, path: str | os.PathLike[str], decode: int, inputs: dict[str, Any]
) -> dict[str, Tensor]:
    model = unwrapped(model)
    tokens, inputs = arguments(model, ids, inputs)
    if Path(path).exists() and Path(path).stat().st_size > 0 and not is_trace(path):
        raise ValueError(f"{path} exists and is not a trace")
    count = 1 if tokens is None else len(tokens)
    if not 0 <= decode < count:
        raise ValueError(f"cannot decode {decode} of {count} tokens: give 0 to {count - 1}")
    with ExitStack() as undo, torch.no_grad():
        # The model runs in eval mode, as dropout would make the trace random.
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        stages, producer = record(model.eval(), tokens, decode, inputs)
    if not stages:
        raise ValueError(f"no module of {type(model).__name__} gives a tensor of floats")
    if shared := sorted(inputs.keys() & stages.keys()):
        raise ValueError(f"`{shared[0]}` is the name of an input and of a module")
    # A language model's logits are most often its head's, and are then stored once.
    same = [n for n, x in stages.items() if "result" in stages and is_same(x, stages["result"])]
    result = same[-2] if len(same) > 1 and hasattr(model, "generate") else None
    if result is not None:
        del stages["result"]
    saved = {name: copied(x) for name, x in inputs.items() if isinstance(x, Tensor)}
    stages = ({} if tokens is None else {IDS: tokens}) | saved | stages
    metadata = {
        "format": "1",
        "producer": producer,
        # safetensors sorts the tensors, and so loses the order in which they were produced.
        "order": json.dumps(list(stages)),
    }
    if tokens is not None:
        metadata["prefill"] = str(count - decode)
    if result is not None:
        metadata["result"] = result
    if inputs:
        metadata["inputs"] = json.dumps({n: None if n in saved else x for n, x in inputs.items()})
    with tempfile.TemporaryDirectory(prefix=".bloomery-", dir=Path(path).parent) as folder:
        save_file(stages, Path(folder, "new"), metadata)
        Path(folder, "new").replace(path)
    return stages


def is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(torch.allclose(a.float(), b.float(), 0, 0, equal_nan=True))


def is_trace(path: str | os.PathLike[str]) -> bool:
    try:
        with safe_open(os.fspath(path), "pt") as file:
            return IDS in set(file.keys()) or "inputs" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def arguments(
    model: Module, ids: Ids, inputs: dict[str, Any]
) -> tuple[Tensor | None, dict[str, Any]]:
    """The token ids, and the other inputs on the model's device and in its type."""
    given: dict[str, Any] = dict(ids) if isinstance(ids, Mapping) else {IDS: ids}
    given = {name: value for name, value in given.items() if value is not None}
    if twice := sorted(given.keys() & inputs.keys()):
        raise ValueError(f"`{twice[0]}` is given twice")
    given = {name: value for name, value in (given | inputs).items() if value is not None}
    if not given:
        raise ValueError("there is no input: give token ids, or the model's arguments by name")
    tokens = one_sequence(given.pop(IDS)) if IDS in given else None
    weight = next((w for w in model.parameters() if w.is_floating_point()), torch.zeros(()))
    dtype = weight.dtype if weight.element_size() > 1 else None
    for name, value in list(given.items()):
        if isinstance(value, bool | int | float | str):
            continue
        try:
            tensor = torch.as_tensor(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"`{name}` is no tensor, number or string, and cannot be saved"
            ) from error
        tensor = tensor[None] if name.endswith(("_ids", "_mask")) and tensor.ndim == 1 else tensor
        given[name] = tensor.to(weight.device, dtype if tensor.is_floating_point() else None)
    # A tokenizer's mask of ones says nothing.
    if tokens is not None and given.keys() == {"attention_mask"} and given["attention_mask"].all():
        given.clear()
    return tokens, given


def one_sequence(ids: Sequence[int] | Tensor) -> Tensor:
    tokens = torch.as_tensor(ids)
    if tokens.numel() == 0:
        raise ValueError("the prompt has no tokens")
    if tokens.is_floating_point() or tokens.shape[:-1].numel() != 1 or tokens.min() < 0:
        raise ValueError("the ids must be one sequence of integers, none negative")
    return tokens.reshape(-1).to("cpu", torch.int64, copy=True)


def record(
    model: Module, ids: Tensor | None, decode: int, inputs: dict[str, Any]
) -> tuple[dict[str, Tensor], str]:
    """The stages in the order of their production, and what produced them."""
    library = sys.modules.get("transformers")
    is_pretrained = library is not None and isinstance(model, library.PreTrainedModel)
    producer = f"torch {torch.__version__}, {type(model).__name__}"
    if is_pretrained:
        from bloomery import _transformers

        producer = _transformers.producer(model)
        layers = _transformers.find_layers(model) if ids is not None and not inputs else None
        if layers is not None:
            return _transformers.record(model, layers, ids, decode), producer
    if decode and inputs:
        raise ValueError("`decode` takes token ids alone")
    if decode:
        raise ValueError(f"{type(model).__name__} has no KV cache of transformers to decode with")
    return record_modules(model, ids, inputs, is_pretrained), producer


def record_modules(
    model: Module, ids: Tensor | None, inputs: dict[str, Any], by_keyword: bool
) -> dict[str, Tensor]:
    recorder = Recorder(keeps_any_shape=True)
    recorder.start_pass(0 if ids is None else len(ids))
    device = next((weight.device for weight in model.parameters()), None)
    tokens = [] if ids is None else [ids[None].to(device)]
    if by_keyword and tokens:
        inputs = {IDS: tokens.pop()} | inputs
    with ExitStack() as undo:
        for name, module in model.named_modules():
            if name and is_traced(model, name):
                hook_module(recorder, undo, name, module)
        output = model(*tokens, **inputs)
    # Not `lm_head`, nor InternLM2's `output`: nothing says that these are logits.
    if "result" not in recorder.rows:
        recorder.add("result", first_float(output))
    return recorder.stages()
