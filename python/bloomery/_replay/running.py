"""One forward pass, in which each stage can be kept, replaced, perturbed or left out."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from .dataflow import LIVE, PICKED, ROUTED, Flow
from .edits import Edits
from .inputs import Inputs
from .loading import Model
from .operations import Operations
from .stages import RESULT, Call, Outline, Stage, first_float, layout, replaced

ROPE = "apply_rotary_pos_emb"


class Finished(BaseException):
    """The last stage that is wanted has been computed."""


@dataclass
class Frame:
    call: Call
    # Whether it works on rows that a choice selected, so that it has no stages.
    is_routed: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def next_key(self, name: str) -> str:
        self.counts[name] += 1
        return f"{self.call.key}/{name}#{self.counts[name]}"


@dataclass
class Pass:
    model: Model
    inputs: Inputs
    outline: Outline
    operations: Operations
    # Sees a stage's value, and may give the one that later stages should read instead.
    visit: Callable[[Stage, Tensor], Tensor | None]
    edits: Edits = field(default_factory=Edits)
    # The first pass finds the calls and stages. Later ones keep to those.
    surveys: bool = False
    # If set, only these calls run, and the pass ends after the stage `last`.
    needed: Collection[str] | None = None
    last: str | None = None
    # The recorded value of a stage whose call does not run.
    recorded: Callable[[Stage], Tensor | None] = lambda _: None
    # Sees the input of each call, before it runs.
    enter: Callable[[Call, Tensor], None] | None = None

    def run(self) -> Any:
        self.frames = [Frame(Call("", "", None))]
        self.names: Counter[str] = Counter()
        self.operations.start(self.model, self.edits, self.frames)
        arguments = self.edits.arguments(self.inputs)
        arguments = tree_map(self.operations.admit, arguments)
        with ExitStack() as undo, suppress(Finished):
            undo.enter_context(plain_kernels())
            undo.enter_context(self.edits.applied(self.model))
            self.intercept(undo)
            with self.operations:
                return self.inputs.call(self.model.module, arguments)
        return None

    def intercept(self, undo: ExitStack) -> None:
        own = {}
        for path, module in self.model.modules.items():
            if self.needed is None or self.reaches(path):
                own[module] = module.__dict__.get("forward")
                forward = partial(self.call, module, path, module.forward)
                # transformers reads the signature of some.
                module.__dict__["forward"] = update_wrapper(forward, module.forward, (), ())
        undo.callback(restore, own)
        for source in {sys.modules.get(type(module).__module__) for module in own}:
            if rope := getattr(source, ROPE, None):
                undo.callback(setattr, source, ROPE, rope)
                setattr(source, ROPE, partial(self.rope, rope))
        if caches := sys.modules.get("transformers.cache_utils"):
            update = caches.Cache.update
            undo.enter_context(
                mock.patch.object(
                    caches.Cache, "update", lambda *a, **k: self.cache(update, *a, **k)
                )
            )

    def reaches(self, path: str) -> bool:
        """Whether a call that runs may call the module at `path`."""
        return path not in self.outline.callers or any(
            caller in (self.needed or ()) for caller in self.outline.callers[path]
        )

    def call(self, module: Module, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        parent, x = self.frames[-1], first_float([args, kwargs.get("hidden_states")])
        key = parent.next_key(path)
        call = self.outline.calls.get(key)
        is_routed = parent.is_routed or (call is None and not self.surveys)
        if self.surveys:
            is_routed |= x is not None and bool(self.operations.flow_of(x).flags & ROUTED)
            if not is_routed:
                call = self.outline.add(Call(key, path, parent.call))
                self.names[path] += 1
        if call is None:
            self.frames.append(Frame(Call(key, path, parent.call), is_routed))
            try:
                return self.edits.called(path, module, forward, args, kwargs)
            finally:
                self.frames.pop()
        if x is not None and path:
            given = self.stage(call, "input", x)
            args, kwargs = replaced(args, x, given), replaced(kwargs, x, given)
            if self.enter is not None:
                with _disable_current_modes():
                    self.enter(call, given)
        if self.needed is not None and key not in self.needed and call.outline is not None:
            return self.stand_in(call)
        self.frames.append(Frame(call))
        try:
            forward = self.inputs.in_steps(module, forward)
            output = self.edits.called(path, module, forward, args, kwargs)
        finally:
            self.frames.pop()
        if self.surveys:
            call.outline = outline_of(output)
        if (y := first_float(output)) is not None:
            output = replaced(output, y, self.stage(call, "output", y))
        self.operations.pass_through(output, call, has_stage=f"{key}:output" in self.outline.stages)
        return output

    def stand_in(self, call: Call) -> Any:
        """The output of a call that the last stage does not need, but for its recorded value."""
        with _disable_current_modes():
            zeros = partial(torch.zeros_like, device=self.model.device)
            output = tree_map(lambda x: zeros(x) if isinstance(x, Tensor) else x, call.outline[0])
            stage, y = self.outline.stages.get(f"{call.key}:output"), first_float(output)
            if stage is not None and y is not None and (value := self.recorded(stage)) is not None:
                y.copy_(self.operations.as_read(value))
                self.operations.mark(y, stage)
        return output

    def stage(self, call: Call, part: str, value: Tensor) -> Tensor:
        """Enters one stage, and gives the tensor that the pass goes on with."""
        key = f"{call.key}:{part}"
        if not (self.surveys or key in self.outline.stages):
            return value
        if type(value) is not Tensor:
            return value
        with _disable_current_modes():
            flow = self.operations.flow_of(value)
            if self.surveys and is_comparable(value, part, flow):
                count = self.names[call.path]
                name = (call.path or RESULT) + (f"#{count}" if count > 1 else "")
                name += "" if part == "output" else f".{part}"
                rows = layout(value, self.inputs.lengths)
                self.outline.stages[key] = Stage(key, name, call, part, value.shape, flow, *rows)
            stage = self.outline.stages.get(key)
            if stage is None or value.shape != stage.shape:
                return value
            if self.operations.describes:
                stage.flow = flow
            edited = self.edits.at_stage(stage, value)
            other = self.visit(stage, edited)
            if key == self.last:
                raise Finished
            other = edited if other is None else self.operations.as_read(other)
            # The caller may hold an input too, as it holds the residual stream.
            in_place = part == "input" and not stage.is_copy and 0 not in value.stride()
            if part == "input" and other is value and not in_place:
                return value
            result = value if in_place else torch.empty_like(value)
            self.operations.mark(result.copy_(other), stage)
            return result

    def rope(self, rope: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame, rotated = self.frames[-1], self.edits.rotated(rope, args, kwargs)
        is_pair = isinstance(rotated, tuple) and len(rotated) == 2
        if frame.is_routed or not is_pair or not frame.next_key(ROPE).endswith("#1"):
            return rotated
        q, k = rotated
        return self.stage(frame.call, "q_rope", q), self.stage(frame.call, "k_rope", k)

    def cache(self, update: Any, cache: Any, k: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = self.frames[-1]
        if not frame.is_routed and frame.next_key("cache").endswith("#1"):
            k, v = self.stage(frame.call, "k_cache", k), self.stage(frame.call, "v_cache", v)
            k, v = self.operations.as_cached(k), self.operations.as_cached(v)
        return update(cache, k, v, *args, **kwargs)


def restore(own: dict[Module, Any]) -> None:
    for module, forward in own.items():
        if forward is None:
            del module.__dict__["forward"]
        else:
            module.__dict__["forward"] = forward


def is_comparable(value: Tensor, part: str, flow: Flow) -> bool:
    if not value.is_floating_point() or value.numel() == 0 or flow.flags & PICKED:
        return False
    return part != "input" or bool(flow.flags & LIVE)


def outline_of(output: Any) -> Any:
    """`output` without its values, in a list. None if it holds unknown objects."""
    plain = Tensor | bool | int | float | str | None

    def emptied(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty_like(x, device="meta")
        return x if isinstance(x, plain) else None

    leaves = tree_leaves(output)
    if not all(isinstance(x, plain) or "Cache" in type(x).__name__ for x in leaves):
        return None
    with _disable_current_modes():
        return [tree_map(emptied, output)]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Full f32, with attention as separate operations, so that its roundings are simulated."""
    backends = torch.backends
    with ExitStack() as undo:
        undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        # A few models draw random numbers even in eval mode.
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        undo.enter_context(torch.no_grad())
        yield
