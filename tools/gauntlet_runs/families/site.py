"""Where a fault or a healthy difference is planted."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

from gauntlet_runs.families.models import Engine, Family


class UnsuitableError(Exception):
    """This family lacks what would be changed."""


@dataclass
class Site:
    family: Family
    dtype: str
    rng: Random
    # The first token of each pass but the first, and the tokens before decoding began.
    starts: list[int]
    prefill: int
    is_everywhere: bool

    @cached_property
    def engine(self) -> Engine:
        return self.family.engine(self.dtype)

    @property
    def source(self) -> Any:
        """The Python module of the family's code."""
        return sys.modules[type(self.engine.model).__module__]

    def every(self, pattern: str, having: str = "forward") -> list[Any]:
        """The modules within the layers whose paths end in `pattern`."""
        named = self.engine.model.model.layers.named_modules()
        found = [
            module
            for name, module in named
            if re.fullmatch(rf"\d+(\..*)?{pattern}", name)
            and getattr(module, having, None) is not None
        ]
        require(found)
        return found

    def modules(self, pattern: str, having: str = "forward") -> list[Any]:
        """All of those, or one."""
        found = self.every(pattern, having)
        return found if self.is_everywhere else [self.rng.choice(found)]

    def setting(self, key: str) -> Any:
        value = self.family.settings.get(key)
        require(value is not None)
        return value

    def configure(self, **changes: Any) -> str:
        self.is_everywhere = True
        self.engine = self.family.engine(self.dtype, changes)
        return ", ".join(f"{key} = {value}" for key, value in changes.items())

    def patch(self, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replaces a function of the family's code, in every layer."""
        require(hasattr(self.source, name))
        self.is_everywhere = True
        self.engine.patches.append((self.source, name, wrap(getattr(self.source, name))))


def require(condition: object) -> None:
    if not condition:
        raise UnsuitableError


Plant = Callable[[Site], str]


@dataclass(frozen=True)
class Fault:
    cause: str
    plant: Plant
    # Whether it lies in the weights or the config alone, so that a checkpoint can have it.
    is_stored: bool


def registrar(faults: list[Fault]) -> Callable[..., Callable[[Plant], Plant]]:
    def fault(cause: str, is_stored: bool = False) -> Callable[[Plant], Plant]:
        def register(plant: Plant) -> Plant:
            faults.append(Fault(cause, plant, is_stored))
            return plant

        return register

    return fault
