"""Seeded Llama models whose weights make mistakes visible."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from oracle.folder import BF16, Array, Json, Tensors
from oracle.trace_hf import DTYPES

SKEW_GROUP = 32
# A group's mean lies within this many deviations of zero, so some groups are all of one sign.
MAX_SKEW = 2.5
# Output deviation per unit of input. Scores then spread by about 2 and logits by about 3.
GAINS = {"q_proj": 1.6, "k_proj": 1.2, "gate_proj": 1.4, "up_proj": 0.8, "lm_head": 3.0}


def matrix(rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Array:
    values = rng.standard_normal((outputs, inputs))
    if name.endswith("_proj"):
        means = rng.uniform(-MAX_SKEW, MAX_SKEW, (outputs, -(-inputs // SKEW_GROUP)))
        values += means.repeat(SKEW_GROUP, axis=1)[:, :inputs]
    deviation = 0.5 if name == "embed_tokens" else GAINS.get(name, 1.0) / np.sqrt(inputs)
    return np.asarray(values * (deviation / values.std()))


def parameter(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> Array:
    *_, module, kind = name.split(".")
    if kind == "bias":
        values = rng.normal(0, 0.3, shape)
    elif module.endswith("norm"):
        values = rng.uniform(0.4, 1.6, shape)
    else:
        values = matrix(rng, module, *shape)
    # Exact in both bf16 and f16, so a model's weights are the same in every dtype.
    return values.astype(BF16).astype(np.float16).astype(np.float32)


def empty(config: Json, dtype: str) -> Any:
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig.from_dict(settings), dtype=DTYPES[dtype], attn_implementation="eager"
    )
    return model.eval()


def with_weights(config: Json, tensors: Tensors) -> Any:
    """An f32 model with exactly these untied weights."""
    model = empty(config, "f32")
    model.load_state_dict({name: torch.tensor(t.astype(np.float32)) for name, t in tensors.items()})
    return model


def seeded(config: Json, dtype: str, seed: int) -> Any:
    model = empty(config, dtype)
    rng = np.random.default_rng(seed)
    for name, tensor in sorted(model.named_parameters()):
        tensor.data.copy_(torch.tensor(parameter(rng, name, tuple(tensor.shape))))
    return model


def weights_of(model: Any) -> Tensors:
    return {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}
