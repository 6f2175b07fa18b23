"""Round-to-nearest INT4 in AWQ's GEMM layout, and the zero-point clamp that breaks it."""

import numpy as np

from oracle.folder import Array, Checkpoint, Tensors

# Nibble n of a word, lowest first, holds output 8c + NIBBLE_OUTPUTS[n].
NIBBLE_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)
MAX_CODE = 15
MIDDLE = 8
# Keeps an all-zero group from dividing by zero.
MIN_SCALE = 1e-6


def pack(codes: Array) -> Array:
    """[rows, outputs] codes to I32 [rows, outputs / 8]."""
    words = np.zeros((codes.shape[0], codes.shape[1] // 8), np.uint32)
    for nibble, output in enumerate(NIBBLE_OUTPUTS):
        words |= codes[:, output::8].astype(np.uint32) << (4 * nibble)
    return words.view(np.int32)


def unpack(words: Array) -> Array:
    codes = np.empty((words.shape[0], words.shape[1] * 8), np.int32)
    for nibble, output in enumerate(NIBBLE_OUTPUTS):
        codes[:, output::8] = (words >> (4 * nibble)) & MAX_CODE
    return codes


def quantize_weight(weight: Array, group_size: int) -> Tensors:
    outputs, inputs = weight.shape
    if inputs % group_size or outputs % 8:
        raise ValueError(f"AWQ cannot hold {weight.shape} in groups of {group_size}")
    groups = weight.astype(np.float32).T.reshape(-1, group_size, outputs)
    # The range takes in zero, so the zero point is a valid code and nothing is clipped to fit it.
    low, high = groups.min(axis=1, initial=0), groups.max(axis=1, initial=0)
    scales = np.maximum((high - low) / MAX_CODE, MIN_SCALE).astype(np.float16)
    steps = scales.astype(np.float32)
    zeros = np.rint(-low / steps).clip(0, MAX_CODE)
    codes = (np.rint(groups / steps[:, None]) + zeros[:, None]).clip(0, MAX_CODE)
    return {
        "qweight": pack(codes.reshape(inputs, outputs)),
        "qzeros": pack(zeros),
        "scales": scales,
    }


def packed_modules(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def centred_codes(tensors: Tensors, module: str) -> Array:
    """q - z, as [inputs, outputs]."""
    codes, zeros = unpack(tensors[f"{module}.qweight"]), unpack(tensors[f"{module}.qzeros"])
    return codes - zeros.repeat(len(codes) // len(zeros), axis=0)


def quantize(source: Checkpoint, group_size: int) -> Checkpoint:
    """Packs every matrix inside a decoder layer. The rest becomes F16, as AutoAWQ saves it."""
    tensors = {}
    for name, tensor in source.tensors.items():
        if ".layers." in name and tensor.ndim == 2:
            for part, value in quantize_weight(tensor, group_size).items():
                tensors[name.removesuffix("weight") + part] = value
        else:
            tensors[name] = tensor.astype(np.float16)
    settings = {
        "dtype" if "dtype" in source.config else "torch_dtype": "float16",
        "quantization_config": {
            "bits": 4,
            "group_size": group_size,
            "modules_to_not_convert": None,
            "quant_method": "awq",
            "version": "gemm",
            "zero_point": True,
        },
    }
    return Checkpoint(source.config | settings, tensors)


def clamp(correct: Checkpoint) -> Checkpoint:
    """The exporter's bug: folds zero points into the codes as clamp(q - z + 8, 0, 15)."""
    folded = {}
    for module in packed_modules(correct.tensors):
        codes = centred_codes(correct.tensors, module) + MIDDLE
        folded[f"{module}.qweight"] = pack(codes.clip(0, MAX_CODE))
        folded[f"{module}.qzeros"] = pack(
            np.full(correct.tensors[f"{module}.scales"].shape, MIDDLE)
        )
    return correct.edited(tensors=folded)


def decode(tensors: Tensors) -> Tensors:
    """The packed modules' weights, as exact F32 [outputs, inputs]."""
    weights = {}
    for module in packed_modules(tensors):
        codes = centred_codes(tensors, module).astype(np.float32)
        scales = tensors[f"{module}.scales"].astype(np.float32)
        weights[f"{module}.weight"] = (codes * scales.repeat(len(codes) // len(scales), axis=0)).T
    return weights
