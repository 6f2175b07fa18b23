"""Quantized matrices: rounding to nearest, decoding, and each format's stored tensors."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from oracle import awq
from oracle.folder import Json

INTEGER_FORMATS = ("awq", "gptq", "int4")
FORMATS = (*INTEGER_FORMATS, "fp8", "nvfp4")
# compressed-tensors' 8-bit schemes, which quantize activations too: their type, and what shares a
# scale in the weights and in the inputs.
W8A8_FORMATS = {
    "fp8-token": ("float", "channel", "token"),
    "fp8-static": ("float", "tensor", "tensor"),
    "w8a8": ("int", "channel", "token"),
}
INT8_MAX = 127
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E2M1_MAX, E4M3_MAX = 6.0, 448.0
NVFP4_GROUP = 16
SMALLEST_SCALE = 1e-6


@dataclass(frozen=True)
class Coded:
    """weight[o, i] = (value(codes[o, i]) - zeros[b]) * scales[b] / divisor,

    where the block b is [o // block_rows, g_idx[i]].
    """

    format: str
    codes: Tensor
    scales: Tensor
    g_idx: Tensor
    zeros: Tensor | None = None
    block_rows: int = 1
    divisor: float = 1.0

    @cached_property
    def decoded(self) -> Tensor:
        values = E2M1[self.codes.int()] if self.format == "nvfp4" else self.codes.float()
        if self.zeros is not None:
            values -= self.zeros.float().index_select(1, self.g_idx)
        steps = (self.scales.float() / self.divisor).index_select(1, self.g_idx)
        if self.block_rows > 1:
            steps = steps.repeat_interleave(self.block_rows, dim=0)[: len(values)]
        return values.mul_(steps)


Weight: TypeAlias = Tensor | Coded


def dense(weight: Weight) -> Tensor:
    return weight.decoded if isinstance(weight, Coded) else weight


def in_groups(weight: Tensor, size: int) -> Tensor:
    """[outputs, groups, size], with a short last group padded by zeros."""
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).view(len(weight), -1, size)


def integers(format: str, name: str, weight: Tensor, group: int) -> Coded:
    inputs = weight.shape[1]
    order = torch.arange(inputs)
    if format == "gptq":  # Act-order: the inputs join their groups in an order of their own.
        order = torch.tensor(np.random.default_rng(zlib.crc32(name.encode())).permutation(inputs))
    g_idx = order.argsort() // group
    groups = in_groups(weight.index_select(1, order), group)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / awq.MAX_CODE).clamp(min=SMALLEST_SCALE)
    scales = scales.to(torch.bfloat16 if format == "int4" else torch.float16)
    zeros = (-low / scales.float()).round().clamp(0, awq.MAX_CODE)
    codes = (weight / scales.float().index_select(1, g_idx)).round_()
    codes = codes.add_(zeros.index_select(1, g_idx)).clamp_(0, awq.MAX_CODE)
    return Coded(format, codes.to(torch.uint8), scales, g_idx, zeros.to(torch.int8))


def fp8_blocks(weight: Tensor, block: int) -> Coded:
    peaks = in_groups(in_groups(weight.abs(), block).amax(2).T.contiguous(), block).amax(2).T
    scales = (peaks / E4M3_MAX).clamp(min=SMALLEST_SCALE).contiguous()
    g_idx = torch.arange(weight.shape[1]) // block
    steps = scales.index_select(1, g_idx).repeat_interleave(block, dim=0)[: len(weight)]
    codes = (weight / steps).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return Coded("fp8", codes, scales, g_idx, block_rows=block)


def nvfp4(weight: Tensor) -> Coded:
    peaks = in_groups(weight.abs(), NVFP4_GROUP).amax(2)
    divisor = float(E2M1_MAX * E4M3_MAX / peaks.max())
    scales = (peaks * divisor / E2M1_MAX).clamp(2.0**-9, E4M3_MAX).to(torch.float8_e4m3fn)
    g_idx = torch.arange(weight.shape[1]) // NVFP4_GROUP
    sizes = weight.abs() / (scales.float() / divisor).index_select(1, g_idx)
    codes = (weight < 0).to(torch.uint8) * 8
    for midpoint in (E2M1[:7] + E2M1[1:8]) / 2:
        codes += sizes > midpoint
    return Coded("nvfp4", codes, scales, g_idx, divisor=divisor)


def eight_bits(format: str, weight: Tensor) -> Coded:
    type, strategy, _ = W8A8_FORMATS[format]
    largest, peaks = INT8_MAX if type == "int" else E4M3_MAX, weight.abs().amax(1, keepdim=True)
    if strategy == "tensor":
        peaks = peaks.amax(0, keepdim=True)
    scales = (peaks / largest).clamp(min=SMALLEST_SCALE).bfloat16()
    codes = (weight / scales.float()).clamp_(-largest, largest)
    codes = codes.round().to(torch.int8) if type == "int" else codes.to(torch.float8_e4m3fn)
    g_idx = torch.zeros(weight.shape[1], dtype=torch.long)
    return Coded(format, codes, scales, g_idx, block_rows=len(weight) // len(scales))


def quantize(format: str, name: str, weight: Tensor, group: int) -> Coded:
    weight = weight.contiguous()
    if format in W8A8_FORMATS:
        return eight_bits(format, weight)
    if format == "nvfp4":
        return nvfp4(weight)
    return fp8_blocks(weight, group) if format == "fp8" else integers(format, name, weight, group)


def words(codes: Tensor) -> Tensor:
    """Eight neighbours in a row to a word, the first in the lowest nibble."""
    codes = codes.to(torch.uint8)
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(codes), -1)


def stored(weight: Coded) -> dict[str, Tensor]:
    """A module's tensors, by their last names."""
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    if weight.format == "fp8":
        return {"weight": codes, "weight_scale_inv": scales}
    if weight.format in W8A8_FORMATS:
        return {"weight": codes, "weight_scale": scales[0] if len(scales) == 1 else scales}
    if zeros is None:
        return {
            "weight_packed": codes[:, 0::2] | codes[:, 1::2] << 4,
            "weight_scale": scales,
            "weight_global_scale": torch.tensor([weight.divisor]),
        }
    if weight.format == "awq":
        qweight, qzeros = (torch.tensor(awq.pack(t.T.numpy())) for t in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    if weight.format == "gptq":
        return {
            "qweight": words(codes).T,
            "qzeros": words(zeros.T),
            "scales": scales.T,
            "g_idx": weight.g_idx.int(),
        }
    return {
        "weight_packed": words(codes),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T).T,
        "weight_shape": torch.tensor(codes.shape),
    }


def config_group(format: str, group: int, targets: list[str]) -> Json:
    """A compressed-tensors group for `int4` or `nvfp4`."""
    weights: Json = {"type": "int", "strategy": "group", "group_size": group, "symmetric": False}
    if format == "nvfp4":
        weights = {"type": "float", "strategy": "tensor_group", "group_size": NVFP4_GROUP}
        weights |= {"symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
    packing = "nvfp4-pack-quantized" if format == "nvfp4" else "pack-quantized"
    return {"targets": targets, "format": packing, "weights": weights | {"num_bits": 4}}


def eight_bit_group(format: str) -> Json:
    type, weights, inputs = W8A8_FORMATS[format]
    common = {"type": type, "num_bits": 8, "symmetric": True}
    return {
        "targets": ["re:.*_proj$"],
        "format": f"{type}-quantized",
        "weights": common | {"strategy": weights, "dynamic": False},
        "input_activations": common | {"strategy": inputs, "dynamic": inputs == "token"},
    }


def compressed_tensors(*groups: Json) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
        "ignore": ["lm_head"],
    }


def quantization_config(format: str, group: int) -> Json:
    if format in W8A8_FORMATS:
        return compressed_tensors(eight_bit_group(format))
    if format == "fp8":
        block = {"weight_block_size": [group, group]}
        return {"quant_method": "fp8", "activation_scheme": "dynamic"} | block
    common = {"quant_method": format, "bits": 4, "group_size": group}
    if format == "awq":
        return common | {"version": "gemm", "zero_point": True}
    if format == "gptq":
        return common | {"desc_act": True, "sym": False, "checkpoint_format": "gptq_v2"}
    return compressed_tensors(config_group(format, group, ["re:.*_proj$"]))
