"""Checkpoints exported by NVIDIA's ModelOpt, and its tensor dequantizers."""

import copy
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight, pack_int4_in_uint8
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from modelopt.torch.quantization.utils import update_quant_cfg_with_kv_cache_quant
from safetensors.torch import load_file

from oracle.folder import Tensors, read_json


def quantize(model: Any, out: Path, recipe: str, ids: list[int]) -> None:
    settings = copy.deepcopy(getattr(mtq, recipe))
    if recipe == "FP8_DEFAULT_CFG":
        settings = update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
    mtq.quantize(model, settings, lambda model: model(torch.tensor([ids])))
    export_hf_checkpoint(model, export_dir=out)


def int4(packed: Any, scale: Any, group_size: int) -> Any:
    """ModelOpt has no reader for this layout, so its packer confirms the reading."""
    nibbles = torch.stack([packed & 15, packed >> 4], dim=1).flatten(0, 1).float()
    codes = torch.where(nibbles > 7, nibbles - 16, nibbles)
    weight = codes * scale.repeat_interleave(group_size, dim=1)
    if not torch.equal(pack_int4_in_uint8(weight, scale, group_size), packed):
        raise ValueError("ModelOpt packs these weights to other bytes")
    return weight


def decode(folder: Path) -> Tensors:
    """The quantized weights in F32, with `pre_quant_scale` multiplied in."""
    settings = read_json(folder / "hf_quant_config.json")["quantization"]
    stored = load_file(folder / "model.safetensors")
    weights = {}
    for key in (key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")):
        codes, scale = stored[key], stored[f"{key}_scale"]
        if settings["quant_algo"] == "FP8":
            weight = from_quantized_weight(codes, scale, "fp8", torch.float32)
        elif settings["quant_algo"] == "W4A16_AWQ":
            weight = int4(codes, scale, settings["group_size"])
        else:
            shape = torch.Size([codes.shape[0], 2 * codes.shape[1]])
            weight = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale,
                double_scale=stored[f"{key}_scale_2"],
                block_sizes={-1: settings["group_size"]},
            )
        inputs = stored.get(key.removesuffix("weight") + "pre_quant_scale", torch.ones(1))
        weights[key] = (weight * inputs.float()).numpy()
    return weights
