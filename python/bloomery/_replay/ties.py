"""Finds the choices that the engine made at near ties, from the stages that follow them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .choices import Swap
from .recording import Bound
from .stages import Stage

if TYPE_CHECKING:
    from .replay import Computed

# A recorded stage, and one of its rows. None stands for all of them.
Place = tuple[str, "int | None"]


@dataclass(frozen=True)
class TieRules:
    """bloomery's constants. Its `thresholds.rs` says where each comes from."""

    perturbed_replays: int
    deviations: float
    swaps_per_row: int
    rounds: int
    error_left: float


class Ties:
    def __init__(
        self,
        rules: TieRules,
        bound: Bound,
        roundoff: float,
        deciders: Mapping[str, Stage],
        exact: Computed,
        lanes: Sequence[Computed],
    ) -> None:
        """`deciders` gives the first recorded stage that each choice affects."""
        self.rules, self.bound, self.exact = rules, bound, exact
        self.deciders = {
            key: stage
            for key, stage in deciders.items()
            if key in exact.choices
            and all(
                key in lane.choices
                and lane.choices[key].scores.shape == exact.choices[key].scores.shape
                for lane in lanes
            )
        }
        self.margins = {
            key: rules.deviations * exact.choices[key].spread([lane.choices[key] for lane in lanes])
            for key in self.deciders
        }
        self.noise = {}
        for key in {stage.key for stage in self.deciders.values()}:
            expected = exact.rows[key]
            spread = sum(squares(lane.rows[key] - expected) for lane in lanes) / len(lanes)
            self.noise[key] = spread + squares(expected) * roundoff**2 / 3
        self.swaps: set[Swap] = set()
        self.doubtful: dict[Place, list[Swap]] = {}

    def errors(self, computed: Computed) -> dict[str, Tensor]:
        return {key: squares(computed.rows[key] - self.bound.values[key]) for key in self.noise}

    def open_places(self) -> dict[Place, list[Swap]]:
        """The rows that err by more than their noise, each with its near ties, closest first."""
        errors, found = self.errors(self.exact), defaultdict(list)
        for key, stage in self.deciders.items():
            choice, rows = self.exact.choices.get(key), self.bound.bindings[stage.key].rows
            if choice is None or len(choice.scores) != len(self.margins[key]):
                continue
            is_wrong = errors[stage.key] > self.noise[stage.key]
            if not is_wrong.any():
                continue
            for share, swap in choice.near_ties(key, self.margins[key], self.rules.swaps_per_row):
                row = choice.token_of(swap.row, len(is_wrong)) if rows is None else None
                if row is None or is_wrong[row]:
                    found[stage.key, row].append((share, swap))
        return {place: [swap for _, swap in sorted(ties)] for place, ties in found.items()}

    def resolve(self, swapped: Callable[[Iterable[Swap]], Computed]) -> None:
        """Tries a swap in each such row at once, and keeps those that bring their row nearer."""
        tried: set[Swap] = set()
        places = self.open_places()
        for _ in range(self.rules.rounds):
            untried = {at: [s for s in swaps if s not in tried] for at, swaps in places.items()}
            trial = {at: swaps[0] for at, swaps in untried.items() if swaps}
            if not trial:
                break
            tried.update(trial.values())
            other = swapped(self.swaps | set(trial.values()))
            before, after = self.errors(self.exact), self.errors(other)
            kept = {
                swap
                for (key, row), swap in trial.items()
                if after[key][row].sum() < self.rules.error_left**2 * before[key][row].sum()
            }
            if kept:
                self.swaps |= kept
                # A larger swap may have hidden the effect of one that was tried before it.
                rows = {row for (_, row), swap in trial.items() if swap in kept}
                tried -= {
                    swap for (_, row), swaps in places.items() if row in rows for swap in swaps
                }
                tried.update(swap._replace(out=swap.into, into=swap.out) for swap in self.swaps)
                self.exact = other if len(kept) == len(trial) else swapped(self.swaps)
                places = self.open_places()

        def is_open(swaps: list[Swap]) -> bool:
            """Whether some were not tried, or so many scores tie that not all were listed."""
            listed = Counter((swap.choice, swap.row) for swap in swaps)
            return not tried.issuperset(swaps) or max(listed.values()) >= self.rules.swaps_per_row

        self.doubtful = {at: swaps for at, swaps in places.items() if is_open(swaps)}

    def trials(self, seed: int) -> list[Swap]:
        """The swaps of one perturbed pass, which make the doubt a part of the noise."""
        count = self.rules.perturbed_replays
        return [swap for swaps in self.doubtful.values() for swap in swaps[seed % count :: count]]

    def doubtful_rows(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = defaultdict(list)
        for key, row in self.doubtful:
            rows[key] += [] if row is None else [row]
        return dict(rows)


def squares(rows: Tensor) -> Tensor:
    return rows.double().nan_to_num(0, 0, 0).square().sum(1)
