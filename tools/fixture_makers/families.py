"""Write the fixtures of the families beyond Llama, with what transformers makes of each."""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from safetensors.torch import save_file

from fixture_makers.llama import BARE_IDS, WITHOUT_TOKENIZER, new_fixture, rope, shape
from oracle import internvl, tiny_llama
from oracle.folder import Json, sort_metadata, write_json
from oracle.recording import trace_with_bare_hooks
from oracle.trace_hf import load, trace

SMALL = shape(24, 6, 2, 8, 20) | WITHOUT_TOKENIZER | {"pad_token_id": 0}
THREE_LAYERS = {"num_hidden_layers": 3}
GEMMA3 = SMALL | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 5,
    "query_pre_attn_scalar": 12,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
MISTRAL = SMALL | {"sliding_window": 6}
GPT2 = WITHOUT_TOKENIZER | {"n_layer": 2}
# GPT-2's matrices, each drawn as the Llama module beside it is.
LIKE_LLAMA = {
    "wte": "embed_tokens",
    "wpe": "embed_tokens",
    "c_attn": "k_proj",
    "c_fc": "gate_proj",
    "c_proj": "down_proj",
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.1, 3.0, 7.0],
}
DECODERS: dict[str, tuple[str, Json]] = {
    "mistral": ("mistral", MISTRAL),
    "qwen2-yarn-window": (
        "qwen2",
        SMALL
        | rope("yarn", 100.0, factor=4.0, original_max_position_embeddings=64, beta_fast=8.0)
        | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3-bias": ("qwen3", SMALL | {"attention_bias": True, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA3),
    # The prefill is short enough for the short factors, and the decode steps take the long ones.
    "phi3-longrope": (
        "phi3",
        SMALL
        | {"hidden_size": 48, "rope_parameters": LONGROPE, "original_max_position_embeddings": 17},
    ),
    "mixtral": ("mixtral", SMALL | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "qwen3-moe": (
        "qwen3_moe",
        SMALL
        | THREE_LAYERS
        | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
        | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "gpt2": ("gpt2", GPT2 | {"n_embd": 32, "n_head": 4, "n_positions": 48}),
    "gpt2-scaled-untied": (
        "gpt2",
        GPT2
        | {"n_embd": 18, "n_head": 3, "n_inner": 20, "n_positions": 40, "n_layer": 3}
        | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}
        | {"activation_function": "gelu", "layer_norm_epsilon": 1e-3},
    ),
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS: dict[str, tuple[str, Json]] = {
    "gemma3-wrapper": ("gemma3", GEMMA3),
    "mistral3-wrapper": ("mistral3", MISTRAL | {"model_type": "mistral"}),
}
ACTIVATION_PRESETS = ("W8A8", "W4A8", "FP8_DYNAMIC", "FP8_BLOCK", "FP8", "NVFP4", "MXFP4")


def seed_weights(model: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    for name, tensor in sorted(model.named_parameters()):
        if tensor.ndim == 1 and not name.endswith(".bias"):
            # Gemma adds 1 to what it stores, so this gives every family the same gains.
            offset = 1.0 if model.config.model_type.startswith("gemma") else 0.0
            values = rng.uniform(0.4, 1.6, tuple(tensor.shape)) - offset
        elif tensor.ndim == 2 and (like := LIKE_LLAMA.get(name.split(".")[-2])):
            # A Conv1D weight is [in, out].
            step = -1 if like.endswith("_proj") else 1
            values = tiny_llama.parameter(rng, f"{like}.weight", tuple(tensor.shape)[::step])
            values = values.transpose(range(2)[::step])
        elif tensor.ndim <= 2:
            values = tiny_llama.parameter(rng, name, tuple(tensor.shape))
        else:
            values = rng.normal(0, 0.5 / np.sqrt(tensor.shape[-1] / 4), tuple(tensor.shape))
        tensor.data.copy_(torch.tensor(values))
    return model.eval()


def make_decoder(root: Path, name: str, seed: int) -> None:
    model_type, settings = DECODERS[name]
    folder, expect = new_fixture(root, name)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    seed_weights(model, seed).save_pretrained(folder)
    trace(load(folder, attn="eager"), BARE_IDS, expect / "trace.safetensors", decode=4)
    if name == "qwen3-moe":
        trace(load(folder, "bf16", "eager"), BARE_IDS, expect / "trace-bf16.safetensors")
    if name == "gpt2":
        hooked = load(folder, "bf16", "eager")
        trace_with_bare_hooks(hooked, BARE_IDS, expect / "trace-hooks-bf16.safetensors")


def load_multimodal(folder: Path) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def make_wrapper(root: Path, name: str, seed: int) -> None:
    model_type, text = WRAPPERS[name]
    folder, expect = new_fixture(root, name)
    tower = TOWER | {"image_size": 8, "patch_size": 4}
    if model_type == "mistral3":
        tower |= {"head_dim": 4}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, mm_tokens_per_image=4
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    seed_weights(model, seed).save_pretrained(folder)
    trace(load_multimodal(folder), BARE_IDS, expect / "trace.safetensors")


def make_internvl(root: Path) -> None:
    """The twin in transformers' layout gives the expectation, and is then relaid."""
    twin = root / "internvl-twin"
    config = transformers.AutoConfig.for_model("internvl", **internvl.TWIN)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    seed_weights(model, 20).save_pretrained(twin)
    model = load_multimodal(twin)

    folder, expect = new_fixture(root, "internvl-chat", like=root / "llama")
    internvl.add_image_tokens(folder)
    internvl.relay(twin).write(folder)
    shutil.rmtree(twin)
    trace(model, BARE_IDS, expect / "trace.safetensors")
    internvl.write_picture(expect / "picture.png")
    internvl.trace_picture(model, folder, expect)


def make_activations(root: Path) -> None:
    """What compressed-tensors makes of one input under each preset's activation settings."""
    x = torch.tensor(np.random.default_rng(30).standard_t(3, (1, 3, 256)), dtype=torch.float32)
    tensors, settings = {"input": x[0]}, {}
    for preset in ACTIVATION_PRESETS:
        args = preset_name_to_scheme(preset, ["Linear"]).input_activations
        unit = torch.tensor([140.0]) if preset == "NVFP4" else None
        if args.dynamic:
            scale, zero = compute_dynamic_scales_and_zp(x, args, torch.nn.Identity(), unit)
        else:
            scale, zero = torch.tensor([0.013]), None
            tensors[f"{preset}.input_scale"] = scale
        if unit is not None:
            tensors[f"{preset}.input_global_scale"] = unit
        tensors[preset] = fake_quantize(x, scale, zero, args, global_scale=unit)[0].contiguous()
        settings[preset] = args.model_dump(mode="json", exclude_none=True)
    save_file(tensors, root / "activations.safetensors")
    write_json(root / "activations.json", settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "fixtures"
    parser.add_argument("out", type=Path, nargs="?", default=default, help="must hold `llama`")
    root = parser.parse_args().out
    torch.set_num_threads(1)  # The order of a sum depends on the thread count.

    for seed, name in enumerate(DECODERS):
        make_decoder(root, name, seed)
    for seed, name in enumerate(WRAPPERS, start=10):
        make_wrapper(root, name, seed)
    make_internvl(root)
    make_activations(root)
    for name in (*DECODERS, *WRAPPERS, "internvl-chat"):
        for path in root.glob(f"{name}.expect/*trace*.safetensors"):
            sort_metadata(path)
