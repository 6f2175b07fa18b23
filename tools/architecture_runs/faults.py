"""Plants one fault of each generic kind in a model, with no knowledge of its architecture."""

import copy
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module

from architecture_runs.models import build, matrices
from architecture_runs.score import layer_of

GAINS = (0.5, 0.8, 1.25, 2.0)
INITIAL_STD = 0.02
# What an engine may have in place of a number of the config.
WRONG_FACTOR, WRONG_EPS, THETA_FACTOR = 2.5, 0.1, 0.01
NOT_NUMERIC = re.compile(r"drop|init|tie_|use_cache|output_|return_|loss|jitter|is_|^_")


@dataclass(frozen=True)
class Fault:
    # The weight, the module or the key.
    where: str
    # The ids that name it. Any id names a config's key, if the key is in the cause's detail.
    causes: tuple[str, ...]
    # Gives the faulty model while it is entered.
    planted: Callable[[], Any]


def weights(model: Module, rng: random.Random) -> list[tuple[str, Tensor]]:
    found = [(name, w) for name, w in matrices(model).items() if layer_of(name) is not None]
    return rng.sample(found, len(found))


def replacing(model: Module, where: str, cause: str, values: dict[str, Tensor]) -> Fault:
    @contextmanager
    def planted() -> Iterator[Module]:
        own = {name: model.get_parameter(name).data for name in values}
        try:
            for name, value in values.items():
                model.get_parameter(name).data = value.contiguous()
            yield model
        finally:
            for name, value in own.items():
                model.get_parameter(name).data = value

    return Fault(where, tuple(cause.split()), planted)


def scaled(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, w in weights(model, rng):
        yield replacing(model, name, "scale-factor", {name: w.data * rng.choice(GAINS)})


def zeroed(model: Module, rng: random.Random) -> Iterator[Fault]:
    found = [(name, w) for name, w in model.named_parameters() if layer_of(name) is not None]
    for name, w in rng.sample(found, len(found)):
        cause = "missing-bias" if "bias" in name else "unloaded-weight"
        yield replacing(model, name, cause, {name: torch.zeros_like(w)})


def transposed(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, w in weights(model, rng):
        yield replacing(model, name, "transposed-weight", {name: w.data.mT.reshape(w.shape)})


def permuted(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, w in weights(model, rng):
        if w.ndim == 2:
            rows = w.data[rng.sample(range(len(w)), len(w))]
            yield replacing(model, name, "permuted-weight head-permutation", {name: rows})


def exchanged(model: Module, rng: random.Random, across_layers: bool) -> Iterator[Fault]:
    def place(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name, count=1) if across_layers else name.rsplit(".", 2)[0]

    found = weights(model, rng)
    for name, w in found:
        for other, v in found:
            if other != name and place(other) == place(name) and v.shape == w.shape:
                if across_layers:
                    yield replacing(model, name, "wrong-layer-weight", {name: v.data})
                else:
                    both = {name: v.data, other: w.data}
                    yield replacing(model, name, "swapped-projections", both)
                break


def initialised(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, w in weights(model, rng):
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        fresh = (torch.randn(w.shape, generator=generator) * INITIAL_STD).to(w.dtype)
        yield replacing(model, name, "unloaded-weight", {name: fresh})


def calling(model: Module, name: str, cause: str, forward: Callable[..., Any]) -> Fault:
    @contextmanager
    def planted() -> Iterator[Module]:
        with mock.patch.object(model.get_submodule(name), "forward", forward):
            yield model

    return Fault(name, (cause,), planted)


def modules(model: Module, rng: random.Random, classes: str) -> list[tuple[str, Module]]:
    found = [(n, m) for n, m in model.named_modules() if re.search(classes, type(m).__name__)]
    found = [(name, module) for name, module in found if layer_of(name) is not None]
    return rng.sample(found, len(found))


def skipped(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, module in modules(model, rng, "Norm|MLP$"):
        cause = "missing-norm" if "Norm" in type(module).__name__ else "skipped-module"
        yield calling(model, name, cause, lambda x, *_, **__: x.clone())


def activated(model: Module, rng: random.Random) -> Iterator[Fault]:
    for name, module in modules(model, rng, "Activation|SiLU|GELU|ReLU"):
        options = [torch.nn.functional.silu, torch.nn.functional.gelu, torch.nn.functional.relu]
        probe = torch.linspace(-3, 3, 13, dtype=torch.bfloat16)
        other = max(options, key=lambda f: float((f(probe) - module(probe)).abs().mean()))
        yield calling(model, name, "activation", other)


def wrong_settings(holder: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    for key, value in holder.items():
        inner = vars(value) if hasattr(value, "to_dict") else value
        if not isinstance(key, str) or NOT_NUMERIC.search(key):
            continue
        if isinstance(inner, dict):
            yield from wrong_settings(inner, (*path, key))
        elif isinstance(value, bool):
            yield (*path, key, not value)
        elif key.endswith("theta") and isinstance(value, int | float) and value:
            yield (*path, key, value * THETA_FACTOR)
        elif isinstance(value, float) and value > 0:
            yield (*path, key, WRONG_EPS if "eps" in key else value * WRONG_FACTOR)


def misconfigured(model: Module, rng: random.Random) -> Iterator[Fault]:
    changes = list(wrong_settings(vars(model.config), ()))
    for *path, key, value in rng.sample(changes, len(changes)):

        @contextmanager
        def planted(path: list[str] = path, key: str = key, value: Any = value) -> Iterator[Module]:
            holder = config = copy.deepcopy(model.config)
            for name in path:
                holder = holder[name] if isinstance(holder, dict) else getattr(holder, name)
            (holder if isinstance(holder, dict) else vars(holder))[key] = value
            other = build(config, model.dtype)
            other.load_state_dict(model.state_dict())
            yield other

        yield Fault(key, (), planted)


KINDS: dict[str, Callable[[Module, random.Random], Iterator[Fault]]] = {
    "config": misconfigured,
    "scaled": scaled,
    "skipped": skipped,
    "sibling": lambda model, rng: exchanged(model, rng, across_layers=False),
    "zeroed": zeroed,
    "permuted": permuted,
    "activation": activated,
    "other-layer": lambda model, rng: exchanged(model, rng, across_layers=True),
    "random": initialised,
    "transposed": transposed,
}
