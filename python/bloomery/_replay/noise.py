"""Simulates a correct engine's rounding: each value moves up or down by one standard deviation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .lazy import Source
from .loading import Model
from .wire import DTYPES, Message

# The operations that only move, select or compare floats, and so round nothing. Engines take a
# running sum in f32, as one in 16 bits would be of no use.
EXACT = set(
    """_to_copy _unsafe_view abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd copy
    cumsum embedding empty_like fill flip floor full_like gather index index_copy index_put
    _index_put_impl index_select masked_fill masked_scatter masked_select max maximum
    max_pool2d_with_indices min minimum nan_to_num neg new_empty new_full new_ones new_zeros
    ones_like relu repeat repeat_interleave roll round scatter select_scatter sign slice_scatter
    sort stack topk tril triu where zero zeros_like""".split()  # noqa: SIM905
)
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# Engines compute an angle in f32, and its error grows with it.
OF_ANGLES = {"sin", "cos", "polar"}
F16_ROUNDOFF, F32_ROUNDOFF, LEAST_FLOAT = 2.0**-11, 2.0**-24, torch.finfo(torch.float32).min
# A uniform error within ±u has the deviation u/√3, and one within a step has step/√12.
PER_ROUNDOFF, PER_STEP = 3**-0.5, 12**-0.5
# A prime, so that the signs do not repeat from row to row.
SIGNS = 65_521
SAMPLE = 1 << 14
# Attention's weights sum to 1, and have been perturbed.
MAX_WEIGHT_SUM = 1.1


@dataclass(frozen=True)
class Numerics:
    """What bloomery allows the engine."""

    # The type of its activations, and the largest relative error of one operation.
    dtype: str
    roundoff: float
    # The share of `roundoff`² / 3 that rounding many weights comes to.
    mean_rounding_share: float
    # Whether the checkpoint may be a rounding or a quantization of the trace's weights.
    weights_may_differ: bool
    # The stored tensors that are known not to be.
    same_weights: frozenset[str]
    # Whether float matrices were quantized on a grid that is only assumed.
    assumes_grid: bool
    # How every product's operands, and the KV cache, are rounded. See `dither`.
    inputs: Message | None
    operands: Message | None
    cache: Message | None
    # Whether inputs are also quantized where the checkpoint asks for it.
    stated_inputs: bool
    # Whether attention's sum of values is rounded to f16 after each key.
    f16_attention: bool

    def is_quantized(self, model: Model, path: str) -> bool:
        """Whether the weight at `path` has an error of quantization."""
        source = model.sources[path]
        entries = [model.entries[name] for name in source.stored if name not in self.same_weights]
        if self.assumes_grid and len(source.shape) > 1 and model.steps is not None:
            return True
        return self.weights_may_differ and any(entry.get("quantized") for entry in entries)

    def input_rounding(self, model: Model, path: str) -> Message | None:
        stated = model.entries[model.sources[path].stored[0]].get("input")
        return (stated if self.stated_inputs else None) or self.inputs


@cache
def signs(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    once = torch.randint(2, (SIGNS,), generator=generator, dtype=torch.float32) * 2 - 1
    return once.repeat(2).to(device)


class Noise:
    """One perturbed pass. The same `seed` gives the same errors."""

    def __init__(self, numerics: Numerics, seed: int, predicted: frozenset[str]) -> None:
        self.numerics, self.predicted = numerics, predicted
        self.deviation = numerics.roundoff * PER_ROUNDOFF
        self.state = seed + 1

    def pieces(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Runs of the values of dense tensors that are laid out alike, each with random signs."""
        flat = [x.as_strided((x.numel(),), (1,)) for x in tensors]
        for parts in zip(*(x.split(SIGNS) for x in flat), strict=True):
            self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
            start = (self.state >> 33) % SIGNS
            yield (*parts, signs(parts[0].device)[start : start + len(parts[0])])

    def moved(self, x: Tensor, by: Tensor, times: float) -> Tensor:
        """`x` ± `times` · `by`."""
        x = x.clone(memory_format=torch.contiguous_format)
        for part, size, sign in self.pieces(x, by.contiguous()):
            part.addcmul_(size, sign, value=times)
        return x

    def nudged(self, x: Tensor, deviation: float | None = None) -> Tensor:
        x = x.clone()
        self.round_in_place(x, deviation)
        return x

    def round_in_place(self, x: Tensor, deviation: float | None = None) -> None:
        is_expanded = any(x.stride(axis) == 0 and size > 1 for axis, size in enumerate(x.shape))
        if x.dtype != torch.float32 or is_expanded or x.numel() == 0:
            return
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        dense = x if x.permute(order).is_contiguous() else x.contiguous()
        for part, sign in self.pieces(dense):
            # A mask is the least float or infinite, and must stay a mask.
            part.mul_(1 + (deviation or self.deviation) * sign).clamp_min_(LEAST_FLOAT)
        if dense is not x:
            x.copy_(dense)

    def summed(self, weights: Tensor, result: Tensor) -> Tensor:
        """The `result` of a product, with a rounding for each key if `weights` are attention's."""
        if not (weights.min() >= 0 and (weights.sum(-1) < MAX_WEIGHT_SUM).all()):
            return result
        roundings = (weights > 0).sum(-1, keepdim=True) * self.numerics.mean_rounding_share
        return self.moved(result, result * roundings.sqrt(), F16_ROUNDOFF * PER_ROUNDOFF)

    def angle(self, x: Tensor) -> Tensor:
        return self.nudged(x, 2 * F32_ROUNDOFF)

    def dither(self, x: Tensor, rounding: Message) -> Tensor:
        """`x` with the error of a narrow type.

        `rounding` has the type's `bits` after the point and its `least` exponent, or neither for
        integers. With `top`, that value stands for `headroom` times the peak of each `group`: a
        number of columns, 0 for a row, or none for the tensor.
        """
        size, scale = x.abs().nan_to_num(0, 0, 0), torch.ones((), device=x.device)
        if rounding["top"] is not None:
            group = rounding["group"]
            if group is None:
                scale = size.max()
            elif group == 0 or x.shape[-1] % group:
                scale = size.amax(-1, keepdim=True)
            else:
                scale = size.unflatten(-1, (-1, group)).amax(-1).repeat_interleave(group, -1)
            scale = (scale * rounding["headroom"] / rounding["top"]).clamp_min(1e-30)
        step = scale.expand_as(x)
        if rounding["bits"] is not None:
            exponent = (size / scale).log2().floor().clamp_min(rounding["least"])
            step = scale * (exponent - rounding["bits"]).exp2()
        # A value under half a step becomes zero, which is a smaller error.
        return self.moved(x, torch.minimum(step * PER_STEP, size), 1)

    def weight(self, model: Model, path: str, value: Tensor, rows: range | None) -> Tensor:
        """The weight as the other side may have held it."""
        numerics, source = self.numerics, model.sources[path]
        if numerics.is_quantized(model, path) and path not in self.predicted:
            value = self.moved(value, source.load(rows, model.steps).to(value.device), PER_STEP)
        if numerics.operands is not None and value.ndim > 1:
            value = self.dither(value, numerics.operands)
        if roundoff := self.weight_roundoff(model, source, value):
            deviation = roundoff * PER_ROUNDOFF * numerics.mean_rounding_share**0.5
            value = self.nudged(value, deviation)
        return value

    def weight_roundoff(self, model: Model, source: Source, value: Tensor) -> float:
        types = []
        sample, dtype = value.flatten()[:SAMPLE], DTYPES[self.numerics.dtype]
        if not torch.equal(sample.to(dtype).float(), sample):
            types.append(dtype)
        if self.numerics.weights_may_differ and source.stored[0] not in self.numerics.same_weights:
            types.append(DTYPES[model.entries[source.stored[0]]["dtype"]])
        return max((torch.finfo(dtype).eps / 2 for dtype in types), default=0.0)

    def product_inputs(
        self, args: Any, weight_of: Callable[[Tensor], str | None], model: Model
    ) -> Any:
        """The arguments of a product, with its activations as the engine rounds them."""
        *others, x, weight = args
        if (path := weight_of(weight)) is None:
            return args
        for rounding in (self.numerics.input_rounding(model, path), self.numerics.operands):
            x = x if rounding is None else self.dither(x, rounding)
        return (*others, x, weight)
