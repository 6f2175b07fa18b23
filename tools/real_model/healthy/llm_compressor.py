"""Quantizes and rotates with llm-compressor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from real_model.healthy.other_quantizers import GROUP
from real_model.healthy.saving import save
from real_model.healthy.texts import chat_samples, prose_samples, tokenizer_of

SAMPLES, SAMPLE_TOKENS, AWQ_GRID = 4, 128, 10
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
# An uncalibrated scale is whatever `torch.empty` found in memory. A fixed one is repeatable.
UNCALIBRATED_SCALE = 3e-31


def prose(model: Path) -> list[list[int]]:
    return prose_samples(model, SAMPLES, SAMPLE_TOKENS)


def chats(model: Path) -> list[list[int]]:
    return chat_samples(model)[:SAMPLES]


@dataclass(frozen=True)
class Recipe:
    scheme: str
    method: str = "rtn"
    samples: Callable[[Path], list[list[int]]] | None = None
    fp8_cache: bool = False
    # Where to also leave the model with its scales folded in and nothing quantized.
    folded: str | None = None


def modifiers(recipe: Recipe) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    scheme = preset_name_to_scheme(recipe.scheme, ["Linear"])
    if scheme.weights.strategy == "group":
        scheme.weights.group_size = GROUP
    settings: dict[str, Any] = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if recipe.fp8_cache:
        settings["kv_cache_scheme"] = FP8_CACHE
    if recipe.method == "gptq":
        return [GPTQModifier(**settings)]
    steps = [QuantizationModifier(**settings)]
    if recipe.method == "awq":
        steps.insert(0, AWQModifier(n_grid=AWQ_GRID))
    if recipe.method == "smoothquant":
        steps.insert(0, SmoothQuantModifier(smoothing_strength=0.8))
    return steps


def apply(steps: list[Any], model: Any, source: Path, samples: list[list[int]]) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot

    calibration: dict[str, Any] = {"pipeline": "datafree"}
    if samples:
        data = {"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]}
        calibration = {"dataset": Dataset.from_dict(data), "num_calibration_samples": len(samples)}
    # Pinning needs an accelerator.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor):
        oneshot(model, processor=tokenizer_of(source), recipe=steps, **calibration)


def save_floats(model: Any, source: Path, out: Path, tied: bool = True) -> None:
    """Saves the weights alone in bf16, with nothing in the config about how they were made."""
    import torch
    from transformers import AutoModelForCausalLM

    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    if not tied:
        plain.config.tie_word_embeddings = False
        plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight.clone())
    state = model.state_dict()
    plain.load_state_dict({key: state[key] for key in plain.state_dict()})
    save(plain, source, out)


def compress(recipe: Recipe, source: Path, out: Path) -> None:
    import torch

    from oracle.trace_hf import load

    # Calibration in bf16 is very slow on most CPUs.
    model = load(source, "f32" if recipe.samples else "bf16")
    apply(modifiers(recipe), model, source, recipe.samples(source) if recipe.samples else [])
    if recipe.folded:
        save_floats(model, source, out.with_name(recipe.folded))
    if recipe.samples:
        model.to(torch.bfloat16)
    elif recipe.fp8_cache:
        for name, scale in model.named_parameters():
            if name.endswith((".k_scale", ".v_scale")):
                scale.data.fill_(UNCALIBRATED_SCALE)
    save(model, source, out, save_compressed=True)


def rotate(source: Path, out: Path, centered: bool) -> None:
    """Fuses SpinQuant's R1 and R2 into the weights.

    llm-compressor first subtracts each embedding's mean, which changes what a model with RMSNorm
    computes. Without that step, the rotation is exact.
    """
    from llmcompressor.modifiers.transform import SpinQuantModifier

    from oracle.trace_hf import load

    model = load(source, "f32")
    # A Hadamard matrix's size is a power of two, so R1 is block-diagonal.
    steps = [SpinQuantModifier(rotations=["R1", "R2"], transform_block_size=GROUP)]
    center = SpinQuantModifier._center_embeddings if centered else lambda *_: None
    with mock.patch.object(SpinQuantModifier, "_center_embeddings", center):
        apply(steps, model, source, [])
    save_floats(model, source, out, tied=False)


def maker(scheme: str, *args: Any, **options: Any) -> Callable[[Path, Path], None]:
    return partial(compress, Recipe(scheme, *args, **options))
