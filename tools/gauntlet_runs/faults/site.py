"""What a fault is planted in, and the register of faults."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random

import torch
from torch import Tensor

from gauntlet_runs import codes, gpt2
from gauntlet_runs.attention import Attention
from gauntlet_runs.codes import Coded
from gauntlet_runs.engine import Engine
from gauntlet_runs.model import Model

ENGINE, CHECKPOINT, BOTH = ("engine",), ("checkpoint",), ("engine", "checkpoint")


class Unsuitable(Exception):
    """This draw gives no usable case, so another is made."""


@dataclass
class Site:
    rng: Random
    # The float model, which stays as it is.
    source: Model
    # A fault in a checkpoint edits only `engine.model`, which is then written out.
    engine: Engine
    in_checkpoint: bool
    # One layer, or all. A fault that reaches further says so by calling `everywhere`.
    layers: list[int]
    ids: list[int]
    group: int
    # Replaces `--ids` in the command.
    arguments: list[str] = field(default_factory=list)
    # The faulty checkpoint without a healthy change that came with the fault. This is measured.
    equivalent: Model | None = None
    # Replaces the reference, for a fault that is something the engine's checkpoint lacks.
    other_reference: Model | None = None

    @property
    def model(self) -> Model:
        return self.engine.model

    def everywhere(self) -> None:
        self.layers = list(range(self.model.depth))

    def attentions(self) -> list[Attention]:
        return [self.engine.layers[n].attention for n in self.layers]

    def each(self, name: str) -> list[str]:
        return [f"model.layers.{n}.{name}".rstrip(".") for n in self.layers]

    def pick(self, wanted: Callable[[str, Tensor], bool]) -> str:
        """One of a layer's modules outside its experts, by its name within the layer."""
        prefix = "model.layers.0."
        names = [
            name.removeprefix(prefix).removesuffix(".weight")
            for name, weight in self.source.weights.items()
            if name.startswith(prefix) and name.endswith(".weight") and ".experts." not in name
            if wanted(name.removesuffix(".weight"), weight)
        ]
        if self.model.gpt2:
            names = [name for name in names if not name.endswith(gpt2.FUSED)]
        if not names:
            raise Unsuitable
        return self.rng.choice(names)

    def projection(self, *among: str) -> str:
        return self.pick(lambda name, _: name.endswith(among or "_proj"))

    def norm(self) -> str:
        return self.pick(lambda name, _: name.endswith("norm"))

    def get(self, name: str) -> Tensor:
        """An exporter goes wrong before it quantizes, and an engine after."""
        return codes.dense((self.source if self.in_checkpoint else self.model).weights[name])

    def put(self, name: str, weight: Tensor) -> None:
        old = self.model.weights.get(name)
        if self.in_checkpoint and isinstance(old, Coded):
            weight = codes.quantize(old.format, name, weight, self.group)
        elif self.in_checkpoint:
            weight = self.model.as_stored(weight)
        self.model.weights[name] = weight

    def change(self, name: str, edit: Callable[[Tensor], Tensor]) -> None:
        """Edits this tensor of each faulty layer, where there is one."""
        for key in self.each(name):
            if key in self.model.weights:
                self.put(key, edit(self.get(key)).contiguous())

    def change_rows(self, module: str, edit: Callable[[Tensor], Tensor]) -> None:
        self.change(f"{module}.weight", edit)
        self.change(f"{module}.bias", edit)

    def recode(self, module: str | None, edit: Callable[[Coded], Coded]) -> None:
        """Edits the codes of this projection, or of all, in each faulty layer."""
        for prefix in self.each(module or ""):
            for name in self.model.projections(f"{prefix}."):
                weight = self.model.weights[name]
                assert isinstance(weight, Coded)
                self.model.weights[name] = edit(weight)

    def edit_output(self, stage: str, edit: Callable[[Tensor], Tensor]) -> None:
        for name in self.each(stage):
            self.engine.edits[name] = lambda out, _: edit(out)

    def between(self, low: float, high: float) -> float:
        """Uniform in the logarithm."""
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def factor(self, low: float, high: float) -> float:
        """1 plus an amount in this range, or the inverse of that."""
        return math.pow(1 + self.between(low, high), self.rng.choice((-1, 1)))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.rng.getrandbits(32))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator())

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator())


Plant = Callable[[Site], str]


@dataclass(frozen=True)
class Variant:
    id: str
    # Plants the fault and describes it.
    plant: Plant
    places: tuple[str, ...]
    # A trait that the model must have.
    needs: str | None
    # The formats whose codes it edits, if it edits codes.
    formats: tuple[str, ...]
    dtype: str | None
    # It lies outside the forward pass: in the ids, the tokenizer or the generation settings.
    outside: bool
    # The cause that `diff` should give, which is `id` unless stated.
    cause: str
    # The healthy engine that it is planted in, from `setups.SETUPS`.
    setup: str
    # It changes several stages, and fails unless they are reported as one finding.
    one_finding: bool


VARIANTS: dict[str, list[Variant]] = {}
SERVING_VARIANTS: dict[str, list[Variant]] = {}


def fault(
    id: str,
    places: tuple[str, ...],
    needs: str | None = None,
    formats: tuple[str, ...] = (),
    dtype: str | None = None,
    outside: bool = False,
    cause: str | None = None,
    setup: str = "plain",
    one_finding: bool = False,
    suite: dict[str, list[Variant]] = VARIANTS,
) -> Callable[[Plant], Plant]:
    def register(plant: Plant) -> Plant:
        variant = Variant(
            id, plant, places, needs, formats, dtype, outside, cause or id, setup, one_finding
        )
        suite.setdefault(id, []).append(variant)
        return plant

    return register


serving_fault = partial(fault, suite=SERVING_VARIANTS)
