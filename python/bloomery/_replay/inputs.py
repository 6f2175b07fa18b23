"""What the model is called with: the trace's inputs, or seeded ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module

from .loading import Model
from .wire import Refusal

IDS = "input_ids"
DECODER_IDS = "decoder_input_ids"
SEEDED_TOKENS = 24
AUDIO_SAMPLES = 8000


@dataclass
class Inputs:
    arguments: dict[str, Any]
    # The argument that is passed by position, if any.
    positional: str | None
    # The tokens of the first pass, if the rest were decoded one at a time.
    prefill: int | None = None

    @property
    def lengths(self) -> list[int]:
        given = (self.arguments.get(name) for name in (DECODER_IDS, IDS, "inputs_embeds"))
        return [x.shape[1] for x in given if isinstance(x, Tensor) and x.ndim > 1]

    def call(self, module: Module, arguments: dict[str, Any]) -> Any:
        if self.positional is None:
            return module(**arguments)
        others = {name: value for name, value in arguments.items() if name != self.positional}
        return module(arguments[self.positional], **others)

    def in_steps(self, module: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A rope whose frequencies follow the length gives each pass's tokens their own."""
        kind = str(getattr(module, "rope_type", ""))
        if "dynamic" not in kind and "longrope" not in kind:
            return forward

        def stepwise(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            count = position_ids.shape[-1]
            prefill = self.prefill or count
            steps = position_ids.split([prefill] + [1] * (count - prefill), -1)
            # It remembers the longest sequence, which the next pass must not start from.
            with mock.patch.dict(vars(module)), mock.patch.dict(module._buffers):
                parts = [forward(x, step, *args, **kwargs) for step in steps]
            if isinstance(parts[0], Tensor):
                return torch.cat(parts, dim=-2)
            return tuple(torch.cat(column, dim=-2) for column in zip(*parts, strict=True))

        return stepwise


def parameters_of(module: Module) -> list[str]:
    named = inspect.signature(module.forward).parameters.values()
    return [p.name for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def for_model(model: Model, given: dict[str, Any], prefill: int | None, cached: bool) -> Inputs:
    """With `cached`, the model fills a KV cache."""
    arguments = {
        name: value[None] if name.endswith(("_ids", "_mask")) and value.ndim == 1 else value
        for name, value in given.items()
        if isinstance(value, Tensor)
    }
    arguments = given | arguments
    config, accepted = model.config, parameters_of(model.module)
    positional = IDS if IDS in arguments and IDS not in accepted and config is None else None
    if config is not None:
        check(model, arguments)
        if (
            "use_cache" in accepted
            or "kwargs" in inspect.signature(model.module.forward).parameters
        ):
            arguments["use_cache"] = cached
    inputs = Inputs(arguments, positional)
    if prefill is not None and inputs.lengths and prefill < inputs.lengths[0]:
        inputs.prefill = prefill
    return inputs


def check(model: Model, arguments: dict[str, Any]) -> None:
    name, hint = type(model.module).__name__, "`bloomery.trace` saves a model's inputs with it"
    wanted = [main_input(model)]
    if getattr(model.config, "is_encoder_decoder", False) and DECODER_IDS not in arguments:
        wanted += [DECODER_IDS] if hasattr(model.module, "generate") else []
    for key in wanted:
        if key not in arguments and not (key == IDS and "inputs_embeds" in arguments):
            raise Refusal(f"{name} takes `{key}`, which the trace does not hold", hint)
    if IDS in arguments and wanted[0] == IDS:
        rows = getattr(embedding_of(model), "num_embeddings", None)
        if rows is not None and (last := int(arguments[IDS].max())) >= rows:
            raise Refusal(
                f"the token id {last} is outside the model's vocabulary of {rows}",
                "check that the ids, or the tokenizer, belong to this model",
            )


def embedding_of(model: Model) -> Module | None:
    try:
        return model.module.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def main_input(model: Model) -> str:
    names = getattr(model.module, "main_input_name", IDS)
    return str(names if isinstance(names, str) else names[0])


def seeded(model: Model, ids: list[int]) -> dict[str, Any]:
    """An input for comparing two models. `ids` are used for text, if there are any."""
    config, main = model.config, main_input(model)
    generator = torch.Generator().manual_seed(0)
    text = config.get_text_config() if config is not None else None
    vocabulary = getattr(text, "vocab_size", None)
    given: dict[str, Any] = {}
    if ids:
        tokens = torch.tensor([ids])
    else:
        tokens = torch.randint(vocabulary or 1, (1, SEEDED_TOKENS), generator=generator)
    if main == IDS and (ids or vocabulary):
        given[IDS] = tokens
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        shape = (1, getattr(config, "num_channels", 3), *sides)
        given[main] = torch.randn(shape, generator=generator)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        given[main] = torch.randn(shape, generator=generator)
    elif main == "input_values":
        given[main] = torch.randn((1, AUDIO_SAMPLES), generator=generator)
    else:
        raise Refusal(
            f"bloomery cannot make up the `{main}` that {type(model.module).__name__} takes",
            "record the reference with `bloomery.trace`, and compare that trace",
        )
    if getattr(config, "is_encoder_decoder", False) and DECODER_IDS in parameters_of(model.module):
        given[DECODER_IDS] = tokens
    return given
