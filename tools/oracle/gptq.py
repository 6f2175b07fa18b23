"""GPTQ checkpoints packed by GPTQModel, and GPTQModel's own reading of them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import dynamic_get
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)

from oracle.folder import Array, Checkpoint, Json, Tensors

PARTS = ("qweight", "qzeros", "scales", "g_idx")


def empty_module(block: Json, name: str, outputs: int, inputs: int) -> Any:
    keys = ("bits", "group_size", "sym", "desc_act")
    own = {key: dynamic_get(block.get("dynamic"), name, key, block[key]) for key in keys}
    return TorchLinear(**own, in_features=inputs, out_features=outputs)


def pack(block: Json, name: str, weight: Array, rng: np.random.Generator) -> Tensors:
    """Rounds to nearest. With `desc_act`, the inputs fall into their groups in a random order."""
    outputs, inputs = weight.shape
    module = empty_module(block, name, outputs, inputs)
    g_idx = np.arange(inputs, dtype=np.int32) // module.group_size
    if module.desc_act:
        rng.shuffle(g_idx)
    groups = [weight[:, g_idx == group] for group in range(g_idx.max() + 1)]
    low = np.stack([group.min(axis=1).clip(max=0) for group in groups], axis=1)
    high = np.stack([group.max(axis=1).clip(min=0) for group in groups], axis=1)
    if module.sym:
        high = np.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**module.bits - 1)).astype(np.float16).astype(np.float32)
    zeros = np.full_like(scales, 2 ** (module.bits - 1)) if module.sym else (-low / scales).round()

    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = torch.tensor(weight)
    module.pack_original(linear, *map(torch.tensor, (scales, zeros, g_idx)))
    if block["checkpoint_format"] == "gptq":
        settings = SimpleNamespace(bits=module.bits, pack_dtype=torch.int32)
        convert_gptq_v2_to_v1_format_module(module, settings)
    return {f"{name}.{part}": getattr(module, part).numpy() for part in PARTS}


def quantize(source: Checkpoint, block: Json, seed: int) -> Checkpoint:
    rng = np.random.default_rng(seed)
    tensors: Tensors = {}
    for key, weight in source.tensors.items():
        name = key.removesuffix(".weight")
        wanted = name.endswith("_proj") or (name == "lm_head" and block["lm_head"])
        if wanted and dynamic_get(block.get("dynamic"), name) is not False:
            tensors |= pack(block, name, weight.astype(np.float32), rng)
        else:
            tensors[key] = weight.astype(np.float16)
    return Checkpoint(source.config | {"dtype": "float16", "quantization_config": block}, tensors)


def decode(checkpoint: Checkpoint) -> Tensors:
    """The quantized weights, in F32."""
    block, stored = checkpoint.config["quantization_config"], checkpoint.tensors
    weights = {}
    for name in (key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")):
        shape = stored[f"{name}.scales"].shape[1], len(stored[f"{name}.g_idx"])
        module = empty_module(block, name, *shape)
        for part in PARTS:
            setattr(module, part, torch.tensor(stored[f"{name}.{part}"]))
        if block["checkpoint_format"] == "gptq":
            convert_gptq_v1_to_v2_format_module(module, module.bits, torch.int32)
        module.post_init()
        module.scales = module.scales.float()  # Otherwise each product is rounded to f16.
        weights[f"{name}.weight"] = module.dequantize_weight().T.numpy()
    return weights
