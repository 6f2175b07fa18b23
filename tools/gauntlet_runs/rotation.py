"""Rotations that QuaRot and SpinQuant fuse into weights. The model computes the same function."""

import numpy as np
import torch
from torch import Tensor

from gauntlet_runs.codes import dense
from gauntlet_runs.model import EMBEDDING, HEAD, Model

ROTATIONS = ("rotated-stream", "rotated-heads", "rotated-both")
# The projections that read each norm of a layer.
READERS = {
    "input_layernorm": ("q_proj.weight", "k_proj.weight", "v_proj.weight"),
    "post_attention_layernorm": ("gate_proj.weight", "up_proj.weight", "mlp.gate.weight"),
}


def orthogonal(size: int, rng: np.random.Generator) -> Tensor:
    """A Hadamard matrix with random signs for a power of two, and otherwise a random rotation."""
    if size & (size - 1):
        return torch.tensor(np.linalg.qr(rng.standard_normal((size, size)))[0]).float()
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.tensor(rng.choice((-1, 1), (size, 1)) * matrix / size**0.5).float()


def rotate_stream(model: Model, rng: np.random.Generator) -> None:
    """A norm without a gain commutes with a rotation, so the gains move into their readers."""
    weights, basis = model.weights, orthogonal(model.config["hidden_size"], rng)
    weights.setdefault(HEAD, weights[EMBEDDING])
    model.config["tie_word_embeddings"] = False
    readers = {"model.norm.weight": [HEAD]}
    for n in range(model.depth):
        layer = [name for name in weights if name.startswith(f"model.layers.{n}.")]
        for norm, ends in READERS.items():
            readers[f"model.layers.{n}.{norm}.weight"] = [m for m in layer if m.endswith(ends)]
    for norm, names in readers.items():
        for name in names:
            weights[name] = (dense(weights[name]) * weights[norm]) @ basis
        weights[norm] = torch.ones_like(weights[norm])
    weights[EMBEDDING] = weights[EMBEDDING] @ basis
    for name in weights:
        if ".o_proj." in name or ".down_proj." in name:
            weights[name] = basis.T @ weights[name]


def rotate_heads(model: Model, rng: np.random.Generator) -> None:
    weights, (heads, kv_heads, width) = model.weights, model.heads
    for n in range(model.depth):
        at, basis = f"model.layers.{n}.self_attn", orthogonal(width, rng)
        for name in (f"{at}.v_proj.weight", f"{at}.v_proj.bias"):
            if name in weights:
                weights[name] = torch.block_diag(*[basis.T] * kv_heads) @ weights[name]
        name = f"{at}.o_proj.weight"
        weights[name] = weights[name] @ torch.block_diag(*[basis] * heads)


def rotated(source: Model, form: str, rng: np.random.Generator) -> Model:
    model = source.copy()
    if form != "rotated-heads":
        rotate_stream(model, rng)
    if form != "rotated-stream":
        rotate_heads(model, rng)
    else:  # One form is saved in f32, where no rounding hides a poor fit.
        model.config["dtype" if "dtype" in model.config else "torch_dtype"] = "float32"
    model.weights = {name: model.as_stored(weight) for name, weight in model.weights.items()}
    return model
