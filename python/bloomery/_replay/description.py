"""What bloomery is told of a model, of a trace's binding and of a replay."""

from __future__ import annotations

import json
import re
import statistics
from typing import Any

import torch

from .inputs import embedding_of
from .loading import Model
from .recording import Bound
from .replay import Replay, Survey
from .settings import settings_of
from .stages import RESULT, Stage
from .wire import Message

# A change of basis leaves these alone: the outputs of whole layers, and of the model.
OUTERMOST = re.compile(rf"\D*\.\d+|{RESULT}|lm_head")

# The categories of stages that say nothing of a model by themselves.
PASSIVE = ("embedding", "copy", "residual")


def of_model(model: Model) -> Message:
    config = model.config
    settings = [] if config is None else settings_of(config)
    limit = getattr(config and config.get_text_config(), "max_position_embeddings", None)
    return {
        "class": type(model.module).__name__,
        "notes": model.notes,
        "settings": {each.name: json.dumps(each.value, default=str) for each in settings},
        "vocabulary": getattr(embedding_of(model), "num_embeddings", None),
        "positions": limit if isinstance(limit, int) and limit > 0 else None,
    }


def of_modules(model: Model) -> Message:
    modules = [
        {
            "path": path,
            "class": type(module).__name__,
            "bases": [base.__name__ for base in type(module).mro()[1:-2]],
            "is_linear": isinstance(module, torch.nn.Linear),
            "is_embedding": isinstance(module, torch.nn.Embedding),
        }
        for path, module in model.modules.items()
    ]
    parameters = [
        {
            "path": path,
            "module": path.rpartition(".")[0],
            "shape": source.shape,
            "stored": source.stored,
            "is_as_stored": source.is_as_stored,
        }
        for path, source in model.sources.items()
    ]
    return {"modules": modules, "parameters": parameters}


def of_binding(survey: Survey, bound: Bound) -> Message:
    stages = survey.outline.stages

    # An image or a sound has as many tokens as most of its stages have rows.
    usual_rows = statistics.mode([stages[key].row_count for key in bound.bindings] or [0])

    def is_lookup(stage: Stage) -> bool:
        if stage.is_copy and (reads := stage.flow.keys("stage")) and reads[0] in stages:
            return is_lookup(stages[reads[0]])
        return (
            stage.is_fixed or stage.category(survey.model.modules[stage.call.path]) == "embedding"
        )

    return {
        "bound": [
            {"stored": binding.stored, "is_lookup": is_lookup(stages[key])}
            for key, binding in bound.bindings.items()
        ],
        "inputs": list(survey.inputs.arguments),
        "misfits": list(bound.misfits.values()),
        "tokens": next(iter(survey.inputs.lengths), usual_rows),
    }


def of_replay(replay: Replay) -> Message:
    stages = list(replay.outline.stages.values())
    return {
        "stages": [of_stage(replay, stage) for stage in stages],
        "untested": untested(replay),
    }


def of_stage(replay: Replay, stage: Stage) -> Message:
    model, numerics, order = replay.model, replay.numerics, replay.order
    category, weights = stage.category(model.modules[stage.call.path]), stage.flow.keys("weight")

    def is_noisy(member: Stage) -> bool:
        products = [w for w in member.flow.keys("weight") if len(model.sources[w].shape) > 1]
        reads_cache = any(read.part.endswith("_cache") for read in replay.reads(member))
        return (reads_cache and numerics.cache is not None) or any(
            numerics.is_quantized(model, path)
            or numerics.input_rounding(model, path)
            or numerics.operands
            for path in products
        )

    about: dict[str, Any] = {
        "name": stage.name,
        "category": category,
        # Each span computes rope's angles anew, so no fault is carried through them.
        "inputs": [order[read.key] for read in replay.reads(stage) if not read.is_fixed],
        "other_inputs": [order[read.key] for read in replay.other_reads(stage)],
        "stored_as": model.sources[weights[0]].stored[0] if weights else None,
        "is_quantized": any(numerics.is_quantized(model, path) for path in weights),
        "is_outermost": stage.part == "output" and bool(OUTERMOST.fullmatch(stage.name)),
        "recorded": None,
    }
    if binding := replay.bound.bindings.get(stage.key):
        closure, width = replay.closure(stage), replay.bound.values[stage.key].shape[1]
        parent = stage.call.parent if stage.part == "input" else stage.call
        size = getattr(model.modules[parent.path if parent else ""], "head_dim", None)
        has_heads = category in ("attention", "rope", "cache") and stage.part != "output"
        predicted = replay.predicted_weights.get(stage.key)
        is_head = stage.name in (RESULT, "lm_head") and hasattr(model.module, "generate")
        about["recorded"] = {
            "stored": binding.stored,
            "span": [order[member.key] for member in replay.spans[stage.key]],
            "head_dim": size if has_heads and isinstance(size, int) and width % size == 0 else None,
            "has_token_rows": stage.has_token_rows and binding.rows is None,
            "is_logits": is_head and stage.has_token_rows,
            "has_own_noise": is_noisy(stage),
            "inherits_noise": any(map(is_noisy, closure[:-1])),
            "predicted": predicted and model.sources[predicted].stored[0],
            "is_computed": not all(
                member.is_fixed or member.category(model.modules[member.call.path]) in PASSIVE
                for member in closure
            ),
        }
    return about


def untested(replay: Replay) -> list[tuple[str, str]]:
    """What these inputs could not have shown, each with one of bloomery's ids."""
    found, model = [], replay.model
    tokens = max(replay.survey.inputs.lengths, default=None)
    settings = {each.name: each.value for each in replay.variants.settings}

    def values(words: str) -> list[Any]:
        return [value for name, value in settings.items() if re.search(words, name)]

    if tokens == 1:
        found.append(("attention", "rope and attention, as the only token attends to itself alone"))
    limit = max((x for x in values("max_position_embeddings") if type(x) is int), default=None)
    kinds = [kind for listed in values("layer_types$") for kind in listed or ()]
    slides = not kinds or any("sliding" in str(kind) for kind in kinds)
    windows = [
        x for x in values(r"sliding_window$|(^|\.)window_size$") if type(x) is int and slides
    ]
    if tokens and (idle := [x for x in windows if tokens <= x < (limit or x + 1)]):
        found.append(
            ("sliding-window", f"the sliding window, which takes effect after {min(idle)} tokens")
        )
    if tokens and {"dynamic", "longrope", "llama3"} & set(map(str, values("rope_type$"))):
        found.append(
            ("rope-scaling", f"the rope's scaling, which may have no effect within {tokens} tokens")
        )

    choices, idle_count = replay.whole.exact.choices, 0
    for key, choice in choices.items():
        if re.search(
            r"gate|rout|moe|mlp|ffn|feed_forward", key.rpartition("/")[0].rpartition("/")[2]
        ):
            idle_count += (
                choice.scores.shape[1] > len(choice.indices.unique()) and len(choice.shape) < 3
            )
    if idle_count:
        found.append(("experts", f"the experts that no token chose, in {idle_count} of the layers"))
    used = {path for stage in replay.outline.stages.values() for path in stage.flow.keys("weight")}
    sources = {model.sources[path] for path in used}
    unused = [
        p for p, source in model.sources.items() if source not in sources and "expert" not in p
    ]
    if unused:
        found.append(
            (
                "weights",
                f"the {len(unused)} weights that this input does not use, such as `{unused[0]}`",
            )
        )
    return found
