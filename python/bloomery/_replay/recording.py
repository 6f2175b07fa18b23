"""A trace as the replay sees it, and which stage each of its tensors records."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .inputs import embedding_of
from .loading import Model
from .spill import Spill
from .stages import RESULT, Outline, Stage

HEAD = "lm_head"
# What wrappers put before a model's paths.
WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod|base_model\.model)\.)+")
# Of several calls of a module, a tensor records the last unless another is this much nearer.
CLEARLY_NEARER = 0.5


@dataclass
class Recording:
    read: Callable[[str], Tensor]
    # By stored name, the `stage` that bloomery takes it for. Logits also have the tokens of their
    # `rows`, the `widest` vocabulary that they may be cut from, and `are_log_probabilities`.
    tensors: dict[str, dict[str, Any]]
    inputs: dict[str, Any]
    prefill: int | None = None
    # Whether it is another engine's dump. Its logits are final, and its keys may be in GGUF's
    # order.
    is_dump: bool = False
    # Whether a tensor of an unknown name may be a cache.
    may_have_cache: bool = False

    @property
    def has_cache(self) -> bool:
        stages = (about["stage"] for about in self.tensors.values())
        return self.may_have_cache or any(stage.endswith("_cache") for stage in stages)


@dataclass
class Binding:
    """One recorded stage, as `Stage.rows` lays it out."""

    stored: str
    # Set for logits of some tokens, or of a vocabulary that is padded otherwise.
    rows: list[int] | None = None
    width: int | None = None
    are_log_probabilities: bool = False
    # Whether `rows` only leaves out padding, whose values are up to the engine.
    is_padded: bool = False

    def cut(self, rows: Tensor) -> Tensor:
        rows = (rows if self.rows is None else rows[self.rows])[:, : self.width]
        return rows.log_softmax(-1) if self.are_log_probabilities else rows

    @property
    def is_whole(self) -> bool:
        return (
            (self.rows is None or self.is_padded)
            and self.width is None
            and not self.are_log_probabilities
        )


@dataclass
class Bound:
    bindings: dict[str, Binding] = field(default_factory=dict)
    # The rows that are compared, and all the rows of a stage that has padding.
    values: Spill = field(default_factory=Spill)
    padded: Spill = field(default_factory=Spill)
    # The tensors that are named as a stage is, but have another shape, each with that in words.
    misfits: dict[str, str] = field(default_factory=dict)

    def value(self, stage: Stage) -> Tensor | None:
        """What later stages read, in the stage's own shape."""
        if stage.key not in self.bindings or not self.bindings[stage.key].is_whole:
            return None
        rows = (self.padded if stage.key in self.padded else self.values)[stage.key]
        moved = rows.reshape([stage.shape[axis] for axis in stage.axes])
        return moved.permute([stage.axes.index(axis) for axis in range(len(stage.axes))])


def bind(recording: Recording, model: Model, outline: Outline, own: Spill) -> Bound:
    """`own` holds the model's own run, which tells one layout or one call from another."""
    named, bound = names_of(model, outline, recording.is_dump), Bound()
    mask = torch.as_tensor(recording.inputs.get("attention_mask", [])).flatten() != 0
    numbered = {name.partition("#")[0] for name in recording.tensors if "#" in name}
    for stored, about in sorted(recording.tensors.items(), key=lambda item: item[0] not in named):
        spellings = (stored, WRAPPERS.sub("", stored), about["stage"])
        stages = next((named[name] for name in spellings if name in named), [])
        stages = stages[:1] if stored.removesuffix(".input") in numbered else stages
        stages = [stage for stage in stages if stage.key not in bound.bindings]
        if not stages or not (value := recording.read(stored)).is_floating_point():
            continue
        found = []
        for stage in stages:
            expected = stage.rows(own[stage.key])
            for binding, rows in readings(stage, value.float(), stored, about, recording.is_dump):
                error = (rows - binding.cut(expected)).nan_to_num(0, 0, 0).norm()
                found.append(
                    (error * (CLEARLY_NEARER if stage is stages[-1] else 1), stage, binding, rows)
                )
        if not found:
            shapes = f"{list(value.shape)}, where the model has {list(stages[-1].shape)}"
            bound.misfits[stored] = f"`{stored}` is {shapes}"
            continue
        _, stage, binding, rows = min(found, key=lambda reading: float(reading[0]))
        if (
            stage.has_token_rows
            and binding.rows is None
            and len(rows) == len(mask) > mask.sum() > 0
        ):
            binding.rows, binding.is_padded = mask.nonzero()[:, 0].tolist(), True
            bound.padded[stage.key] = rows.where(mask[:, None], rows.nan_to_num(0, 0, 0))
            rows = rows[mask]
        bound.bindings[stage.key], bound.values[stage.key] = binding, rows
    return bound


def names_of(model: Model, outline: Outline, is_dump: bool) -> dict[str, list[Stage]]:
    """The stages that each name may stand for."""
    named: dict[str, list[Stage]] = defaultdict(list)
    for stage in outline.stages.values():
        named[stage.name].append(stage)
        if "#" in stage.name:
            named[re.sub(r"#\d+", "", stage.name)].append(stage)
    named = dict(named)
    # A trace may come from the model without its head, or with one.
    prefix = getattr(model.module, "base_model_prefix", "") + "."
    for name, stages in list(named.items()):
        if name.partition(".")[0] != RESULT:
            named.setdefault(
                name.removeprefix(prefix) if name.startswith(prefix) else prefix + name, stages
            )
    if model.config is None:
        return named
    # Dumps call the stages of every model as Llama's are called.
    result = named.get(RESULT, [])
    if result and hasattr(model.module, "generate") and (is_dump or HEAD not in named):
        named[HEAD] = result
    if result:
        named.setdefault("logits", result)
    # In vLLM and SGLang this module also multiplies by the up projection.
    for name in [name for name in named if is_dump and name.endswith(".act_fn")]:
        named[name] = named.get(name.replace(".act_fn", ".down_proj.input"), []) + named[name]
    embedding = embedding_of(model)
    for stage in outline.stages.values():
        layer = re.fullmatch(r"\D*\.(\d+)(\..*)?", stage.call.path)
        if stage.part == "output" and model.modules[stage.call.path] is embedding:
            named.setdefault("model.embed_tokens", [stage])
        elif layer and stage.part.endswith("_cache"):
            named.setdefault(f"model.layers.{layer[1]}.self_attn.{stage.part}", [stage])
        elif layer and is_dump and stage.part == "output" and not layer[2]:
            named.setdefault(f"model.layers.{layer[1]}", [stage])
    return named


def readings(
    stage: Stage, value: Tensor, stored: str, about: dict[str, Any], is_dump: bool
) -> Iterator[tuple[Binding, Tensor]]:
    """Each way in which `value` could be the stage, as rows."""
    count, width = stage.row_count, stage.shape.numel() // stage.row_count
    sizes = [size for size in value.shape if size > 1]
    if "widest" in about and stage.has_token_rows:
        logits = value.reshape(-1, value.shape[-1])[:, :width]
        rows = about["rows"] or list(range(count))[-len(logits) :]
        if len(rows) == len(logits) and rows[-1] < count and width <= about["widest"]:
            binding = Binding(stored, None, None, about["are_log_probabilities"])
            binding.rows = rows if len(rows) < count else None
            binding.width = logits.shape[1] if logits.shape[1] < width else None
            yield binding, logits
        return
    if value.numel() != stage.shape.numel():
        return
    is_alike = sizes == [size for size in stage.shape if size > 1]
    if is_alike:
        yield Binding(stored), stage.rows(value)
    value = value.reshape(sizes)
    for axis, size in enumerate(sizes[:-1]):
        if size == count:
            rows = value.movedim(axis, 0).reshape(count, width)
            yield Binding(stored), rows
            if is_dump and stage.part == "k_cache" and stage.shape[-1] % 2 == 0:
                pairs = rows.reshape(count, -1, stage.shape[-1] // 2, 2)
                yield Binding(stored), pairs.transpose(2, 3).reshape(count, width)
    if not is_alike and (count not in sizes[:-1]):
        yield Binding(stored), stage.rows(value)
