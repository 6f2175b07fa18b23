"""Sees every operation of a pass: supplies its weights, follows its data and perturbs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from . import choices, noise
from .choices import Chooser
from .dataflow import CHOSEN, LIVE, NOTHING, PICKED, ROUTED, Dataflow, Flow, Node
from .edits import Edits
from .lazy import Lazy, defer
from .loading import Model
from .noise import Noise
from .stages import Call, Stage, first_float

if TYPE_CHECKING:
    from .running import Frame

aten = torch.ops.aten

# A larger matrix, which is an embedding or a head, is read this many values at a time.
PIECE = 1 << 25


@cache
def facts(op: Any) -> tuple[str, bool, bool]:
    """The operation's name, whether it gives a view, and whether it writes to an argument."""
    return op.overloadpacket.__name__.rstrip("_"), op.is_view, op._schema.is_mutable


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    if not isinstance(values, list | tuple):
        return []
    return [tensor for value in values for tensor in tensors_in(value)]


class Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self,
        tick: Callable[[], None],
        chooser: Chooser | None = None,
        noise: Noise | None = None,
        describes: bool = False,
    ) -> None:
        super().__init__()
        self.tick, self.chooser, self.noise = tick, chooser, noise
        # Whether the stages take what they are computed from out of this pass.
        self.describes = describes
        self.dataflow = Dataflow() if describes or noise else None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it means importing it, which takes seconds.
        return False

    def start(self, model: Model, edits: Edits, frames: Sequence[Frame]) -> None:
        self.model, self.edits, self.frames = model, edits, frames
        # The weight that was used last, as an expert's is a slice of the same one again and again.
        self.recent: dict[str, Tensor] = {}

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tick()
        name, is_view, writes = facts(op)
        kwargs = kwargs or {}
        inputs = tensors_in(args)
        if any(type(x) is Lazy for x in inputs):
            if writes and type(args[0]) is Lazy:
                return defer(op, args, kwargs)
            if (result := self.in_pieces(op, args)) is not None:
                return result
            args = self.with_weights(args)
            inputs = tensors_in(args)
        if is_view:
            return op(*args, **kwargs)
        frame, dataflow, perturb = self.frames[-1], self.dataflow, self.noise
        if perturb is not None and name in noise.PRODUCTS:
            args = perturb.product_inputs(args, self.weight_in, self.model)
        elif perturb is not None and name in noise.OF_ANGLES:
            args = (*args[:-1], perturb.angle(args[-1]))
        result = op(*args, **kwargs)
        if perturb is not None and perturb.numerics.f16_attention and name == "bmm":
            result = perturb.summed(args[0], result)
        choice = None
        if op in choices.OPERATIONS and args[0].is_floating_point():
            choice = frame.next_key("choice")
            if self.chooser is not None:
                result = self.chooser.choose(choice, op, args, kwargs, result)
        if dataflow is None:
            return result
        outputs = tensors_in(result)
        flow = dataflow.follow(name, inputs, outputs, frame.call.key)
        if choice is not None:
            dataflow[outputs[-1]] = flow.plus("choice", choice, CHOSEN)
            if len(outputs) > 1 and op not in choices.BEST:
                dataflow[outputs[0]] = flow.plus("choice", choice, PICKED)
        elif perturb is not None and flow.flags & LIVE and name not in noise.EXACT and outputs:
            if name == "index_add":
                # Only the rows that it adds to are rounded again.
                rows = outputs[0].index_select(args[1], args[2])
                outputs[0].index_copy_(args[1], args[2], perturb.nudged(rows))
            else:
                perturb.round_in_place(outputs[0])
        return result

    def with_weights(self, values: Any) -> Any:
        if type(values) is Lazy:
            return self.weight(values)
        if isinstance(values, list | tuple):
            return [self.with_weights(value) for value in values]
        return values

    def weight(self, lazy: Lazy, rows: range | None = None) -> Tensor:
        model, path = self.model, lazy.path
        if rows is None and path in self.recent:
            return self.recent[path]
        value = model.cache.get(lazy.source, model.device, rows)
        if path in model.sources:
            value = self.edits.weight(model, path, value)
            if self.noise is not None:
                value = self.noise.weight(model, path, value, rows)
            if self.dataflow is not None:
                self.dataflow[value] = NOTHING.plus("weight", path, LIVE)
            if rows is None and value.ndim > 2:
                same_module = path.rpartition(".")[0]
                self.recent = {p: v for p, v in self.recent.items() if p.startswith(same_module)}
                self.recent[path] = value
        return value

    def in_pieces(self, op: Any, args: Any) -> Tensor | None:
        """A lookup or a product with a matrix that is too large to read whole."""
        weight = args[0] if op in (aten.t.default, aten.embedding.default) else args[-1]
        whole = getattr(weight, "transposed_from", weight)
        is_large = type(whole) is Lazy and whole.ndim == 2 and whole.numel() > PIECE
        if not is_large or not whole.source.is_as_stored or self.edits.touches(whole.path):
            return None
        if op is aten.t.default:
            transposed = defer(op, args, {})
            transposed.transposed_from = weight
            return transposed
        count, step = len(whole), max(PIECE // whole.shape[1], 1)
        pieces = [range(start, min(start + step, count)) for start in range(0, count, step)]
        if op is aten.embedding.default and whole is weight:
            ids = args[1]
            if not 0 <= int(ids.min()) <= int(ids.max()) < count:
                raise IndexError(f"an id lies outside the {count} rows of `{whole.path}`")
            result = torch.empty((*ids.shape, whole.shape[1]), device=self.model.device)
            for rows in pieces:
                if (within := (ids >= rows.start) & (ids < rows.stop)).any():
                    result[within] = self.weight(whole, rows)[ids[within] - rows.start]
        elif op in (aten.mm.default, aten.addmm.default) and whole is not weight:
            x = args[-2]
            if self.noise is not None:
                x = self.noise.product_inputs((x, whole), lambda w: w.path, self.model)[0]
            result = torch.cat([x @ self.weight(whole, rows).T for rows in pieces], dim=1)
            result += self.with_weights(args[0]) if op is aten.addmm.default else 0
            if self.noise is not None:
                self.noise.round_in_place(result)
        else:
            return None
        if self.dataflow is not None:
            others = [x for x in tensors_in(args) if type(x) is not Lazy]
            flow = self.dataflow.follow("", others, [], self.frames[-1].call.key)
            for lazy in (whole, *(x for x in args if type(x) is Lazy and x.path)):
                flow = flow.plus("weight", lazy.path, LIVE)
            self.dataflow[result] = flow
        return result

    def flow_of(self, value: Tensor) -> Flow:
        return NOTHING if self.dataflow is None or type(value) is Lazy else self.dataflow[value]

    def weight_in(self, value: Tensor) -> str | None:
        flow = self.flow_of(value)
        return flow.keys("weight")[0] if flow.is_weight() else None

    def admit(self, value: Any) -> Any:
        """A copy of one of the model's inputs."""
        if not isinstance(value, Tensor):
            return value
        value = value.to(self.model.device, copy=True)
        if value.is_floating_point():
            value = self.as_read(value.float())
            if self.dataflow is not None:
                self.dataflow[value] = NOTHING.plus("input", "", LIVE)
        return value

    def as_read(self, recorded: Tensor) -> Tensor:
        """A recorded value as the engine went on with it, which may be before it was rounded."""
        recorded = recorded.to(self.model.device)
        return recorded if self.noise is None else self.noise.nudged(recorded)

    def as_cached(self, value: Tensor) -> Tensor:
        if self.noise is None or self.noise.numerics.cache is None:
            return value
        with _disable_current_modes():
            value.copy_(self.noise.dither(value, self.noise.numerics.cache))
        return value

    def mark(self, value: Tensor, stage: Stage) -> None:
        if self.dataflow is None:
            return
        flow = Flow(frozenset({Node("stage", stage.key)}), stage.flow.flags & LIVE)
        if value.nbytes < value.untyped_storage().nbytes():
            rest = self.dataflow[value]
            flow = Flow(flow.nodes | rest.nodes, rest.flags)
        self.dataflow[value] = flow

    def pass_through(self, output: Any, call: Call, has_stage: bool) -> None:
        """Notes that a tensor which is no stage of `call` is there only if that runs."""
        if self.dataflow is None or not self.describes:
            return
        own = first_float(output) if has_stage else None
        for value in tree_leaves(output):
            if type(value) is Tensor and value is not own:
                flow = self.dataflow[value].plus("passed", call.key)
                self.dataflow[value] = Flow(flow.nodes, flow.flags & ~ROUTED)
