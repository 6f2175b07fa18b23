"""What transformers does with a model, beyond a full trace: bare hooks and generated text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn import Module

from oracle.folder import Json
from oracle.trace_hf import chat_text, encode

GREEDY_TOKENS = 12
# f32 engines differ by about 1e-4 in a logit, so a lead this large picks the same token in all.
MIN_GREEDY_LEAD = 0.01


def trace_with_bare_hooks(model: Module, ids: Sequence[int], path: Path) -> None:
    """Saves every named module's output untouched, as a user's few lines of hooks would."""
    tensors = {"input_ids": torch.tensor([ids])}
    names = {module: name for name, module in model.named_modules() if name}

    def keep(module: Module, _args: object, output: Any) -> None:
        first = output if torch.is_tensor(output) else output[0]
        tensors[names[module]] = first.contiguous().clone()

    hooks = [module.register_forward_hook(keep) for module in names]
    with torch.no_grad():
        model(tensors["input_ids"])
    for hook in hooks:
        hook.remove()
    save_file(tensors, path)


def text_expectation(model: Module, tokenizer: Any, prompt: str) -> Json:
    ids = encode(tokenizer, prompt)
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.int64),
        do_sample=False,
        max_new_tokens=GREEDY_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    greedy = output.sequences[0, len(ids) :].tolist()
    best = torch.cat(output.logits).topk(2).values
    lead = float((best[:, 0] - best[:, 1]).min())
    ordinary = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
    if len(greedy) < GREEDY_TOKENS or not set(greedy) <= ordinary or not lead >= MIN_GREEDY_LEAD:
        raise ValueError(
            f"engines may rightly disagree on {greedy} (smallest lead {lead:.2g}): "
            "it ends early, holds a special or padding id, or has a near tie"
        )
    chat = {}
    if tokenizer.chat_template:
        chat = {
            "chat_text": chat_text(tokenizer, prompt),
            "chat_ids": encode(tokenizer, prompt, chat=True),
        }
    return {
        "prompt": prompt,
        "ids": ids,
        **chat,
        "greedy": greedy,
        "greedy_text": tokenizer.decode(greedy),
    }
