"""Where a serving engine gives up precision on purpose, beyond the rounding of its own type."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gauntlet_runs.codes import in_groups
from gauntlet_runs.rounding import DTYPES

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# The largest code of each 8-bit type, and the smallest above zero.
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0}
SMALLEST = {"e4m3": 2.0**-9, "e5m2": 2.0**-16, "int8": 1.0}
# TF32 keeps the first 10 of f32's 23 mantissa bits.
TF32_STEP = 1 << 13


def as_operand(x: Tensor, type: str) -> Tensor:
    if type in DTYPES:
        return x.to(DTYPES[type]).float()
    bits = x.contiguous().view(torch.int32) + (0 if type == "truncated tf32" else TF32_STEP // 2)
    return (bits & -TF32_STEP).view(torch.float32)


def in_8_bits(x: Tensor, type: str, scale: Tensor | float, read_as: str | None = None) -> Tensor:
    """Quantizes with saturation, and dequantizes."""
    codes = (x / scale).clamp(-LARGEST[type], LARGEST[type])
    if type == "int8":
        return codes.round() * scale
    return codes.to(FP8[type]).view(FP8[read_as or type]).float() * scale


def with_dynamic_scales(x: Tensor, type: str, block: int) -> Tensor:
    """Each block of a token's values is scaled by its own largest."""
    blocks = in_groups(x.contiguous(), block)
    scales = (blocks.abs().amax(2, keepdim=True) / LARGEST[type]).clamp(min=1e-30)
    return in_8_bits(blocks, type, scales).flatten(1)[:, : x.shape[1]]


@dataclass(frozen=True)
class CacheFormat:
    """One layer's 8-bit KV cache."""

    type: str
    # The scales of `k` and `v`. Without them, each head of each token has its own.
    scales: dict[str, float] | None
    read_as: str | None = None

    def read_back(self, which: str, rows: Tensor, head_dim: int) -> Tensor:
        if self.scales is None:
            return with_dynamic_scales(rows, self.type, head_dim)
        return in_8_bits(rows, self.type, self.scales[which], self.read_as)


@dataclass(frozen=True)
class Arithmetic:
    # What the operands of projections are rounded to, and whether attention's are too.
    operands: str | None = None
    attention_operands: bool = False
    # A projection's running sum is rounded to f16 after this many inputs.
    f16_sum_every: int | None = None
    # One for each layer, or none.
    caches: list[CacheFormat] = field(default_factory=list)
    # The 8-bit type of the inputs of a layer's projections. They take the checkpoint's
    # `input_scale` if it has one, and otherwise a scale for each block, or for each token.
    activations: str | None = None
    activation_block: int | None = None
    # Stages that are rounded to bf16, and whether the trace stores them as BF16.
    bf16_stages: list[str] = field(default_factory=list)
    stored_as_bf16: bool = False
    # How many logits follow the vocabulary's, and the value of each, as text since it may be -inf.
    padding: int = 0
    padding_value: str = "0"
    # The type of the log-probabilities that stand for the logits.
    log_probabilities: str | None = None

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.operands:
            x, weight = as_operand(x, self.operands), as_operand(weight, self.operands)
        if not (step := self.f16_sum_every):
            return x @ weight.T
        total = torch.zeros(len(x), len(weight))
        for part, columns in zip(x.split(step, 1), weight.split(step, 1), strict=True):
            total = total.addmm_(part, columns.T).half().float()
        return total

    def attention_product(self, a: Tensor, b: Tensor) -> Tensor:
        if self.operands and self.attention_operands:
            a, b = as_operand(a, self.operands), as_operand(b, self.operands)
        return a @ b

    def quantized_input(self, x: Tensor, input_scale: Tensor | None) -> Tensor:
        assert self.activations
        if input_scale is not None:
            return in_8_bits(x, self.activations, input_scale)
        return with_dynamic_scales(x, self.activations, self.activation_block or x.shape[1])

    def exported(self, logits: Tensor) -> Tensor:
        """The logits as the engine hands them out."""
        if self.log_probabilities:
            return logits.float().log_softmax(-1).to(DTYPES[self.log_probabilities])
        value = float(self.padding_value)
        if math.isfinite(value):
            value = max(value, torch.finfo(logits.dtype).min)
        return torch.nn.functional.pad(logits, (0, self.padding), value=value)


PLAIN = Arithmetic()
