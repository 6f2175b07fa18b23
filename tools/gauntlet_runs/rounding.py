"""Where an engine rounds. Each choice is one that some correct engine makes."""

from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Rounding:
    """Values are held in f32 and rounded by calling this. Products accumulate in f32."""

    dtype: str = "f32"
    # A norm rounds before its gain as well as after.
    norm_twice: bool = False
    # f32; `flash` rounds the unnormalised probabilities; `eager` rounds the scores and the
    # probabilities; `prescaled` is flash with the scale rounded into q.
    attention: str = "f32"
    # f32; `tables` rounds the cosines and sines; `low` also rounds each product.
    rope: str = "f32"
    # `rounded`; `fused` hands the unrounded sum to the next norm; `f32` never rounds the stream.
    residual: str = "rounded"
    # `rounded` before the product; `fused` with it; an `epilogue` sees gate and up unrounded.
    activation: str = "fused"
    dequantized_weights: bool = False
    # Partial sums over this many slices of the inputs are rounded.
    split_k: int = 1
    bias_after: bool = False
    # Routing weights, and the sum after each expert.
    experts: bool = False
    embedding_scale: bool = False
    f32_logits: bool = False
    # Not a rounding, but engines differ here too: the prompt's pass may bypass the cache.
    prefill_reads_cache: bool = True

    def __call__(self, values: Tensor, when: bool = True) -> Tensor:
        return values.to(DTYPES[self.dtype]).float() if when else values

    @staticmethod
    def draw(dtype: str, rng: Random) -> "Rounding":
        def coin() -> bool:
            return rng.random() < 0.5

        return Rounding(
            dtype,
            norm_twice=coin(),
            attention=rng.choice(("f32", "flash", "eager", "prescaled")),
            rope=rng.choice(("f32", "tables", "low")),
            residual=rng.choice(("rounded", "rounded", "fused", "f32")),
            activation=rng.choice(("rounded", "fused", "epilogue")),
            dequantized_weights=coin(),
            split_k=rng.choice((1, 1, 2, 4)),
            bias_after=coin(),
            experts=coin(),
            embedding_scale=coin(),
            f32_logits=coin(),
            prefill_reads_cache=coin(),
        )


EXACT = Rounding()
