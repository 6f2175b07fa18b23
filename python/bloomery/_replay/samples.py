"""A few tokens of each stage, by which bloomery recognises tensors of unknown names."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from .loading import Model
from .operations import Operations
from .recording import Recording, bind
from .replay import Survey
from .running import Pass
from .stages import RESULT, Stage
from .wire import Message


def is_path(model: Model, name: str) -> bool:
    """Whether `name` is a module's, so that its values need not be looked at."""
    path = re.sub(r"#\d+|\.(input|[qk]_rope|[kv]_cache)$", "", name)
    return path in model.modules or path == RESULT


def sample(
    model: Model, recording: Recording, tokens: list[int], tick: Callable[[], None]
) -> tuple[Message, list[Tensor]]:
    """Each stage is computed from the recorded ones before it."""
    if not tokens and not recording.is_dump and all(is_path(model, n) for n in recording.tensors):
        return {"stages": [], "unknown": [], "misfits": []}, []
    survey = Survey.of(model, replace(recording, may_have_cache=True), tick)
    bound, stages = bind(recording, model, survey.outline, survey.values), survey.outline.stages
    count, values = next(iter(survey.inputs.lengths), 0), {}
    vocabulary = getattr(model.config and model.config.get_text_config(), "vocab_size", None)

    def is_wanted(stage: Stage) -> bool:
        is_new = not stage.is_copy or stage.part.endswith("_cache") or stage.key in bound.bindings
        is_logits = stage.name in (RESULT, "lm_head") and stage.shape[-1] == vocabulary
        has_tokens = stage.has_token_rows and stage.row_count == count
        return is_new and has_tokens and not stage.is_fixed and not is_logits

    def visit(stage: Stage, value: Tensor) -> Tensor | None:
        if is_wanted(stage):
            values[stage.key] = stage.rows(value)[tokens].clone()
        recorded = bound.value(stage)
        return recorded if recorded is not None and recorded.isfinite().all() else None

    if tokens and bound.bindings:
        Pass(model, survey.inputs, survey.outline, Operations(tick), visit).run()
    else:
        for key, stage in stages.items():
            visit(stage, survey.values[key])
    heads = {s.call.path: s.shape[-1] for s in stages.values() if s.part.endswith("_rope")}
    described, matrices = [], []
    for key, rows in values.items():
        stage, binding, recorded = stages[key], bound.bindings.get(key), bound.value(stages[key])
        attention = stage.call.path if stage.part != "output" else stage.name.rpartition(".")[0]
        described.append(
            {
                "names": [stage.name, *([binding.stored] if binding else [])],
                "is_recorded": recorded is not None,
                "head_dim": heads.get(attention),
            }
        )
        matrices += [rows] if recorded is None else [rows, stage.rows(recorded)[tokens]]
    used = {binding.stored for binding in bound.bindings.values()}
    unknown = [name for name in recording.tensors if name not in used]
    return {"stages": described, "unknown": unknown, "misfits": list(bound.misfits)}, matrices
