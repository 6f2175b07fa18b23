"""Recomputes each recorded stage from the recorded ones before it, with and without noise."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from . import inputs
from .choices import Choice, Chooser, Swap
from .edits import Edits
from .loading import Model
from .noise import PER_STEP, Noise, Numerics
from .operations import Operations
from .recording import Bound, Recording
from .running import Pass
from .settings import Variants
from .spill import Spill
from .stages import Call, Outline, Stage
from .ties import TieRules, Ties
from .wire import Message

# Replays under edits that are kept, as bloomery asks for each one's parts in turn.
KEPT_OUTCOMES = 4


@dataclass
class Survey:
    """The model's own run on some inputs."""

    model: Model
    inputs: inputs.Inputs
    outline: Outline
    values: Spill

    @staticmethod
    def of(model: Model, recording: Recording, tick: Callable[[], None]) -> Survey:
        given = inputs.for_model(model, recording.inputs, recording.prefill, recording.has_cache)
        survey = Survey(model, given, Outline(), Spill())

        def keep(stage: Stage, value: Tensor) -> None:
            # A second name for a value is kept only if the trace may have it.
            is_second = stage.is_copy and stage.part == "input"
            ending = ".".join(stage.name.split(".")[-2:])
            if not is_second or any(name.endswith(ending) for name in recording.tensors):
                survey.values[stage.key] = value
            else:
                del survey.outline.stages[stage.key]

        Pass(
            model, given, survey.outline, Operations(tick, describes=True), keep, surveys=True
        ).run()
        return survey


@dataclass
class Computed:
    """One pass: the rows of the stages that were wanted, and the choices on the way."""

    rows: Spill
    choices: dict[str, Choice]


@dataclass
class Outcome:
    """The expected values of some stages under some edits."""

    exact: Computed
    perturb: Callable[[int], Computed]
    swaps: set[Swap] = field(default_factory=set)
    # By stage, the rows whose choice is still in doubt.
    doubtful: dict[str, list[int]] = field(default_factory=dict)
    lanes: dict[int, Computed] = field(default_factory=dict)

    def perturbed(self, seed: int) -> Computed:
        if seed not in self.lanes:
            self.lanes[seed] = self.perturb(seed)
        return self.lanes[seed]


class Replay:
    def __init__(
        self,
        survey: Survey,
        bound: Bound,
        numerics: Numerics,
        rules: TieRules,
        tick: Callable[[], None],
    ) -> None:
        self.survey, self.model, self.bound = survey, survey.model, bound
        self.numerics, self.rules, self.tick = numerics, rules, tick
        # A stage that only repeats another matters only if it is recorded.
        stages = {
            key: replace(stage)
            for key, stage in survey.outline.stages.items()
            if key in bound.bindings or not stage.is_copy
        }
        self.outline = replace(survey.outline, stages=stages)
        self.recorded = [stage for key, stage in stages.items() if key in bound.bindings]
        self.variants = Variants(self.model)
        self.outcomes: dict[str, Outcome] = {}
        self.shortcuts: dict[str, Collection[str] | None] = {}
        # By stage, the variance that quantizing its one weight adds.
        self.predicted = Spill()
        self.predicted_weights: dict[str, str] = {}
        self.first = self.compute(self.recorded, describes=True)
        self.whole = self.settle(self.recorded, [], self.first)

    def compute(
        self,
        stages: Sequence[Stage],
        edits: Sequence[Message] = (),
        chooser: Chooser | None = None,
        noise: Noise | None = None,
        describes: bool = False,
        needed: Collection[str] | None = None,
    ) -> Computed:
        chooser = chooser or Chooser()
        computed, wanted = Computed(Spill(), chooser.made), {stage.key for stage in stages}
        changes, model = Edits(), self.model
        if edits:
            changes = Edits.within(edits, self.weights(stages[0]), self.paths(stages[0]), stages[0])
            model = self.variants.under(edits)
        given: dict[str, Tensor] = {}

        def visit(stage: Stage, value: Tensor) -> Tensor | None:
            if stage.key in wanted:
                computed.rows[stage.key] = self.bound.bindings[stage.key].cut(stage.rows(value))
                if describes and stage.call.key in given:
                    self.predict(stage, given[stage.call.key])
            return self.bound.value(stage)

        def enter(call: Call, x: Tensor) -> None:
            given.clear()
            given[call.key] = x

        operations = Operations(self.tick, chooser, noise, describes)
        run = Pass(model, self.survey.inputs, self.outline, operations, visit, changes)
        run.needed, run.recorded = needed, self.bound.value
        run.enter = enter if describes else None
        run.last = None if describes else stages[-1].key
        run.run()
        if missing := [stage.name for stage in stages if stage.key not in computed.rows]:
            raise RuntimeError(f"`{missing[0]}` changed its shape or did not run again")
        return computed

    def predict(self, stage: Stage, x: Tensor) -> None:
        """For one quantized product of a recorded input, the variance is `Σ x² · step² / 12`."""
        model, path = self.model, f"{stage.call.path}.weight"
        if type(model.modules[stage.call.path]) is not torch.nn.Linear or stage.part != "output":
            return
        quantized = [
            w for w in self.weights(stage, whole=True) if self.numerics.is_quantized(model, w)
        ]
        if quantized == [path] and not self.numerics.assumes_grid:
            steps = model.sources[path].load(None, model.steps).to(x.device)
            variance = x.square() @ (steps * PER_STEP).square().T
            self.predicted[stage.key] = self.bound.bindings[stage.key].cut(stage.rows(variance))
            self.predicted_weights[stage.key] = path

    def settle(
        self, stages: Sequence[Stage], edits: Sequence[Message], exact: Computed | None
    ) -> Outcome:
        """Computes `stages`, with the engine's own choice at each near tie."""
        needed = self.shortcut(stages[0]) if exact is None else None
        predicted = frozenset(self.predicted_weights.values())

        def swapped(swaps: Iterable[Swap]) -> Computed:
            return self.compute(stages, edits, Chooser(swaps), needed=needed)

        def perturb(like: Computed, seed: int, swaps: Iterable[Swap] = ()) -> Computed:
            chooser, noise = Chooser(swaps, like.choices), Noise(self.numerics, seed, predicted)
            return self.compute(stages, edits, chooser, noise, needed=needed)

        first = exact or swapped(())
        outcome = Outcome(first, lambda seed: perturb(first, seed))
        deciders: dict[str, Stage] = {}
        for stage in stages:
            for member in self.closure(stage):
                for choice in member.flow.keys("choice"):
                    deciders.setdefault(choice, stage)
        if not deciders.keys() & first.choices.keys():
            return outcome
        lanes = [outcome.perturbed(seed) for seed in range(self.rules.perturbed_replays)]
        ties = Ties(self.rules, self.bound, self.numerics.roundoff, deciders, first, lanes)
        ties.resolve(swapped)
        # An edit that makes most scores tie would otherwise excuse any output.
        if edits and 2 * len(ties.doubtful) > len(first.rows[stages[0].key]):
            ties.doubtful.clear()
        if not ties.swaps and not ties.doubtful:
            return outcome
        return Outcome(
            ties.exact,
            lambda seed: perturb(ties.exact, seed, ties.trials(seed)),
            ties.swaps,
            ties.doubtful_rows(),
        )

    def outcome(self, stage: Stage, edits: Sequence[Message]) -> Outcome:
        if not edits:
            return self.whole
        key = json.dumps([stage.key, edits])
        if key not in self.outcomes:
            while len(self.outcomes) >= KEPT_OUTCOMES:
                del self.outcomes[next(iter(self.outcomes))]
            self.outcomes[key] = self.settle([stage], edits, None)
        return self.outcomes[key]

    def output(self, stage: Stage, edits: Sequence[Message]) -> Tensor:
        """The stage under `edits`, with no noise and no search for near ties."""
        chooser = Chooser(self.whole.swaps)
        return self.compute([stage], edits, chooser, needed=self.shortcut(stage)).rows[stage.key]

    def shortcut(self, stage: Stage) -> Collection[str] | None:
        """The calls that are enough to compute `stage`. None if it takes all those before it."""
        if stage.key not in self.shortcuts:
            calls, members = self.outline.calls, self.closure(stage)
            starts = [member.call for member in members]
            for member in members:
                keys = member.flow.keys("code") + member.flow.keys("passed")
                starts += [calls[key] for key in keys if key in calls]
                for read in self.reads(member):
                    starts.append(
                        read.call.parent or read.call
                        if read.part in ("input", "output")
                        else read.call
                    )
            needed = {call.key for start in starts for call in start.lineage()}
            try:
                found = self.compute([stage], (), Chooser(self.whole.swaps), needed=needed).rows
                expected = self.whole.exact.rows[stage.key]
                holds = torch.allclose(found[stage.key], expected, equal_nan=True)
            except Exception:  # The model's code may fail in any way on what stands in for a call.
                holds = False
            self.shortcuts[stage.key] = needed if holds else None
        return self.shortcuts[stage.key]

    def reads(self, stage: Stage) -> list[Stage]:
        stages = self.outline.stages
        return [stages[key] for key in stage.flow.keys("stage") if key in stages]

    def other_reads(self, stage: Stage) -> list[Stage]:
        """The outputs of the calls that gave it a second tensor, such as a router's indices."""
        keys = (f"{key}:output" for key in stage.flow.keys("passed"))
        own = {f"{call.key}:output" for call in stage.call.lineage()}
        return [self.outline.stages[k] for k in keys if k in self.outline.stages and k not in own]

    def closure(self, stage: Stage) -> list[Stage]:
        """`stage`, and all that are computed on the way to it from recorded ones."""
        found, unread = {stage.key: stage}, [stage]
        while unread:
            for read in self.reads(unread.pop()):
                binding = self.bound.bindings.get(read.key)
                if read.key not in found and not (binding and binding.is_whole):
                    found[read.key] = read
                    unread.append(read)
        return sorted(found.values(), key=lambda member: self.order[member.key])

    @cached_property
    def order(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.outline.stages)}

    @cached_property
    def spans(self) -> dict[str, list[Stage]]:
        """By recorded stage, the stages of its closure that no earlier one has."""
        spans, taken = {}, set()
        for stage in self.recorded:
            spans[stage.key] = [m for m in self.closure(stage) if m.key not in taken or m.is_fixed]
            taken |= {member.key for member in spans[stage.key]}
        return spans

    def weights(self, stage: Stage, whole: bool = False) -> list[str]:
        """The weights of the stage's span, or of its `whole` closure."""
        members = self.closure(stage) if whole else self.spans[stage.key]
        return list(
            dict.fromkeys(path for member in members for path in member.flow.keys("weight"))
        )

    def paths(self, stage: Stage) -> list[str]:
        """The modules that run within the stage's span."""
        members = self.spans[stage.key]
        keys = [key for m in members for key in m.flow.keys("code") + m.flow.keys("passed")]
        keys += [member.call.key for member in members if member.part == "output"]
        return list(dict.fromkeys(key.rpartition("/")[2].rpartition("#")[0] for key in keys))
