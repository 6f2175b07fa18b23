"""Exports a causal model's prefill with `torch.onnx.export`: `MODEL FILE`."""

import sys

import torch
import transformers
from torch import Tensor


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.inner = model

    def forward(self, input_ids: Tensor) -> Tensor:
        count = input_ids.shape[1]
        mask = torch.full((count, count), -1e9).triu(1)[None, None]
        return self.inner(input_ids, attention_mask=mask, use_cache=False).logits


def main(model: str, file: str) -> None:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    torch.onnx.export(
        Logits(loaded).eval(),
        (torch.arange(3, 15)[None],),
        file,
        dynamo=False,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_axes={"input_ids": {1: "tokens"}},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
