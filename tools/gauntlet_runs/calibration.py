"""Static scales, from the largest values that a model's f32 run reaches."""

import re

import torch
from torch import Tensor

from gauntlet_runs.codes import E4M3_MAX
from gauntlet_runs.engine import Engine
from gauntlet_runs.model import Model
from gauntlet_runs.rounding import EXACT


def shared(module: str) -> str:
    """A layer's experts share their scales, as some see no token."""
    return re.sub(r"experts\.\d+", "experts", module)


class Observer(Engine):
    def __init__(self, model: Model, prefill: int) -> None:
        super().__init__(model, EXACT, prefill)
        self.peaks: dict[str, float] = {}

    def project(self, name: str, x: Tensor) -> Tensor:
        self.peaks[shared(name)] = max(self.peaks.get(shared(name), 0), float(x.abs().max()))
        return super().project(name, x)


def add_input_scales(model: Model, ids: list[int]) -> None:
    observer = Observer(model, len(ids))
    observer.run(ids, taps=())
    for module in (name.removesuffix(".weight") for name in model.projections()):
        scale = torch.tensor([observer.peaks[shared(module)] / E4M3_MAX])
        model.weights[f"{module}.input_scale"] = model.as_stored(scale)


def cached_rows(engine: Engine, ids: list[int]) -> list[dict[str, Tensor]]:
    """Each layer's `k` and `v`."""
    values = engine.run(ids, [name for name in engine.stages if name.endswith("_cache")])
    return [
        {which: values[f"model.layers.{n}.self_attn.{which}_cache"] for which in "kv"}
        for n in range(engine.model.depth)
    ]
