"""A tiny InternVL: built in transformers' layout, and relaid as its authors' `internvl_chat`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

from oracle import internlm2, tiny_tokenizer
from oracle.folder import Checkpoint, Json, Tensors, write_json

IMAGE_TOKENS = ("<img>", "</img>", "<IMG_CONTEXT>")
PROMPT = "The tea?"
# Tiles are larger than the position table's images, so the table is resized.
TILE, PATCH, MAX_TILES = 16, 4, 6
TOKENS_PER_TILE = (TILE // PATCH // 2) ** 2
TOWER = {
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "patch_size": PATCH,
    "image_size": 12,
    "norm_type": "layer_norm",
}
TWIN: Json = {
    "text_config": {
        "model_type": "llama",
        "vocab_size": 283,
        "hidden_size": 48,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": tiny_tokenizer.BOS,
        "eos_token_id": tiny_tokenizer.EOS,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e7},
    },
    "vision_config": TOWER | {"attention_bias": True, "use_qk_norm": True},
    "vision_feature_layer": -2,
    "image_token_id": tiny_tokenizer.IM_END + len(IMAGE_TOKENS),
    "tie_word_embeddings": False,
}
RENAMES = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}


def add_image_tokens(folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(IMAGE_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    internlm2.claim_tokenizer(folder)


def relay(twin: Path) -> Checkpoint:
    native = Checkpoint.read(twin)
    prefix = "language_model."
    text = {k.removeprefix(prefix): t for k, t in native.tensors.items() if k.startswith(prefix)}
    decoder = internlm2.relay(
        Checkpoint(native.config["text_config"] | {"dtype": "bfloat16"}, text)
    )
    tensors: Tensors = {prefix + name: tensor for name, tensor in decoder.tensors.items()}
    for name, tensor in native.tensors.items():
        if name.startswith(prefix) or re.search(r"\.[kv]_proj\.", name):
            continue
        if ".q_proj." in name:
            parts = [native.tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            name, tensor = name.replace("q_proj", "qkv"), np.concatenate(parts)
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    config = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": TILE,
        "max_dynamic_patch": MAX_TILES,
        "ps_version": "v2",
        "select_layer": TWIN["vision_feature_layer"],
        "use_thumbnail": True,
        "llm_config": decoder.config,
        "vision_config": TOWER | {"qkv_bias": True, "qk_normalization": True},
    }
    return Checkpoint(config, tensors)


def write_picture(path: Path) -> None:
    """Hard edges make the resampling overshoot. One side shrinks and the other grows."""
    blocks = np.random.default_rng(21).choice([0, 90, 255], (5, 12, 3)).astype(np.uint8)
    Image.fromarray(blocks.repeat(3, axis=0).repeat(3, axis=1)[:, :35]).save(path)


def trace_picture(model: Any, folder: Path, expect: Path) -> None:
    """Traces the prompt with the picture before it, tiled by Pillow as InternVL's own code does."""
    processor = GotOcr2ImageProcessorPil(
        size={"height": TILE, "width": TILE},
        crop_to_patches=True,
        max_patches=MAX_TILES,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    pixels = processor(Image.open(expect / "picture.png"), return_tensors="pt")["pixel_values"]
    start, end, context = IMAGE_TOKENS
    text = f"{start}{context * TOKENS_PER_TILE * len(pixels)}{end}\n{PROMPT}"
    ids = torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids])
    tensors = {"input_ids": ids, "pixel_values": pixels}

    # The tower's own output is its last layer's, which is not the one that the model reads.
    names = {module: name for name, module in model.named_modules() if name.count(".") > 1}
    names |= {model.lm_head: "lm_head", model.model.multi_modal_projector: "mlp1"}

    def keep(module: torch.nn.Module, _args: object, output: Any) -> None:
        first = output if torch.is_tensor(output) else output[0]
        tensors[names[module]] = first.contiguous().clone()

    for module in names:
        module.register_forward_hook(keep)
    with torch.no_grad():
        model(input_ids=ids, pixel_values=pixels)
    save_file(tensors, expect / "vision-trace.safetensors")
    write_json(expect / "text.json", {"prompt": PROMPT})
