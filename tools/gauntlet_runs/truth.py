"""What a fault really did, by the engine alone, and what fixed thresholds make of a run."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gauntlet_runs.engine import IDS, Engine, Values
from gauntlet_runs.score import CLEAR

# The RMS relative error of one rounding, in machine epsilons, for values spread over many octaves.
ONE_ROUNDING = 0.2123
# Stands for "without bound" in JSON.
UNBOUNDED = 1e30
# The relative and absolute tolerances of torch.testing.assert_close.
TORCH_TOLERANCES = {"f32": (1.3e-6, 1e-5), "f16": (1e-3, 1e-5), "bf16": (1.6e-2, 1e-5)}


def error(found: Tensor, expected: Tensor) -> float:
    """Relative L2 for each token, then the RMS over tokens."""
    found, expected = found.double(), expected.double()
    each = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(each.square().mean().sqrt())


def movements(
    faulty: Iterator[tuple[str, Tensor]],
    healthy: Engine,
    exact: Engine,
    given: Values,
    first_layer: int,
    precision: torch.dtype,
) -> dict[str, float]:
    """Each recorded stage that the fault touches, up to the first that it moves clearly, and how
    far it moves in healthy errors. All three engines read the same recorded inputs."""
    as_recorded = {name: healthy.recorded(name, value) for name, value in given.items()}
    as_recorded = {name: x if name == IDS else x.float() for name, x in as_recorded.items()}
    walks = healthy.walk(given, first_layer), exact.walk(as_recorded, first_layer)
    moved = {}
    for (name, wrong), (_, right), (_, ideal) in zip(faulty, *walks, strict=True):
        if name not in given:
            continue
        wrong, right = healthy.recorded(name, wrong), healthy.recorded(name, right)
        if torch.equal(wrong, right) and wrong.isfinite().all():
            continue
        # A stage that only copies has no error, yet no one could hold it to less than this.
        floor = max(error(right, ideal), ONE_ROUNDING * torch.finfo(precision).eps)
        ratio = error(wrong, right) / floor
        moved[name] = float(f"{ratio:.4g}") if math.isfinite(ratio) else UNBOUNDED
        if moved[name] > CLEAR:
            break
    return moved


def cosine(a: Tensor, b: Tensor) -> float:
    a, b = a.flatten().double(), b.flatten().double()
    return float(a @ b / (a.norm() * b.norm()))


def thresholds(found: Values, expected: Values, dtype: str) -> dict[str, str | None]:
    """The first stage at which each fixed threshold fails."""
    rtol, atol = TORCH_TOLERANCES[dtype]
    rules: dict[str, Callable[[Tensor, Tensor], bool]] = {
        "allclose, torch's tolerances": lambda a, b: torch.allclose(a, b, rtol, atol),
        "allclose, 1e-2": lambda a, b: torch.allclose(a, b, 1e-2, 1e-2),
        "cosine 0.99": lambda a, b: cosine(a, b) >= 0.99,
        "cosine 0.999": lambda a, b: cosine(a, b) >= 0.999,
        "cosine 0.9999": lambda a, b: cosine(a, b) >= 0.9999,
    }
    if not torch.equal(found[IDS], expected[IDS]):
        return dict.fromkeys(rules, IDS)
    stages = [name for name in found if name != IDS]
    return {
        rule: next((s for s in stages if not passes(found[s].float(), expected[s].float())), None)
        for rule, passes in rules.items()
    }
