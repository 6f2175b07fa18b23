"""A checkpoint in memory, its healthy quantized and folded forms, and its files."""

import copy
import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from gauntlet_runs import codes, gpt2
from gauntlet_runs.codes import Coded, Weight
from oracle.folder import Json, fresh, read_json, side_files, write_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# A model this deep gets a shard for each layer, so that its broken copies can share most of them.
SHARDED_LAYERS = 8


@dataclass
class Model:
    config: Json
    # Floats are held in f32, whatever they are stored in.
    weights: dict[str, Weight]
    # Where the tokenizer's files are, and what replaces any of them.
    folder: Path
    files: dict[str, Json] = field(default_factory=dict)

    @staticmethod
    def read(folder: Path) -> "Model":
        weights: dict[str, Weight] = {}
        for shard in sorted(folder.glob("model*.safetensors")):
            weights |= {name: tensor.float() for name, tensor in load_file(shard).items()}
        if not weights:
            raise FileNotFoundError(f"{folder} holds no model*.safetensors")
        config = read_json(folder / "config.json")
        if config["model_type"] == "gpt2":
            config, weights = (
                gpt2.llama_config(config),
                gpt2.llama_weights(weights, config["n_layer"]),
            )
        return Model(config, dict(sorted(weights.items())), folder)

    def copy(self) -> "Model":
        return Model(copy.deepcopy(self.config), dict(self.weights), self.folder, dict(self.files))

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.get("dtype") or self.config["torch_dtype"])

    @property
    def depth(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, KV heads and their width."""
        config, heads = self.config, self.config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        return heads, config["num_key_value_heads"], width

    @property
    def gemma(self) -> bool:
        return bool(self.config["model_type"] == "gemma3_text")

    @property
    def gpt2(self) -> bool:
        return bool(self.config["model_type"] == "gpt2")

    def stage_name(self, name: str) -> str:
        """What traces and reports call one of the engine's stages."""
        return gpt2.stage_name(name) if self.gpt2 else name

    def projections(self, prefix: str = "") -> list[str]:
        return [n for n in self.weights if n.startswith(prefix) and n.endswith("_proj.weight")]

    def as_stored(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).float()

    def rope(self, layer: int) -> Json:
        config = self.config
        rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
        if self.gemma:
            rope = rope[config["layer_types"][layer]]
        return {"rope_type": "default", **rope}

    def set_rope(self, layer: int, rope: Json) -> None:
        """Changes the config's rope for this layer, and so for all of its type."""
        if self.gemma:
            self.config["rope_parameters"][self.config["layer_types"][layer]] = rope
        else:
            self.config.pop("rope_theta", None)
            self.config.pop("rope_scaling", None)
            self.config["rope_parameters"] = rope

    def write(self, folder: Path, like: "Model | None" = None) -> "Model":
        """Shards that hold the same weights as those of `like` become links to its files."""
        assert not self.gpt2, "its weights are held under other names than they are stored"
        write_json(fresh(folder) / "config.json", self.config)
        for file in side_files(self.folder):
            shutil.copyfile(file, folder / file.name)
        for name, contents in self.files.items():
            write_json(folder / name, contents)
        sharded = self.depth >= SHARDED_LAYERS
        weight_map: dict[str, str] = {}
        theirs = like.shards() if like and sharded else {}
        for shard, weights in self.shards().items():
            same = theirs.get(shard, {})
            if like and same.keys() == weights.keys() and all(same[n] is weights[n] for n in same):
                os.link(like.folder / shard, folder / shard)
                index = read_json(like.folder / "model.safetensors.index.json")["weight_map"]
                weight_map |= {name: shard for name in index if index[name] == shard}
            else:
                tensors = self.stored(weights)
                save_file(tensors, folder / shard, {"format": "pt"})
                weight_map |= dict.fromkeys(tensors, shard)
        if sharded:
            index = {"metadata": {}, "weight_map": weight_map}
            write_json(folder / "model.safetensors.index.json", index)
        return replace(self, folder=folder, files={})

    def shards(self) -> dict[str, dict[str, Weight]]:
        if self.depth < SHARDED_LAYERS:
            return {"model.safetensors": self.weights}
        shards: dict[str, dict[str, Weight]] = {}
        for name, weight in self.weights.items():
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            part = layer[1] if layer else name.split(".")[-2]
            shards.setdefault(f"model-{part}.safetensors", {})[name] = weight
        return shards

    def stored(self, weights: dict[str, Weight]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if isinstance(weight, Coded):
                module = name.removesuffix("weight")
                tensors |= {module + part: t for part, t in codes.stored(weight).items()}
            else:
                tensors[name] = weight.to(self.dtype)
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}


def quantized(source: Model, format: str, group: int) -> Model:
    model = source.copy()
    model.config["quantization_config"] = codes.quantization_config(format, group)
    if format in ("awq", "gptq"):
        model.config["dtype" if "dtype" in model.config else "torch_dtype"] = "float16"
    projections = set(source.projections())
    for name, weight in source.weights.items():
        if name in projections:
            model.weights[name] = codes.quantize(format, name, weight, group)
        else:
            model.weights[name] = model.as_stored(weight)
    return model


def folded(source: Model, rng: np.random.Generator) -> Model:
    """Divides channels by a scale where they are made and multiplies it back where they are used,
    as AWQ and SmoothQuant do. The model computes the same function."""
    model = source.copy()
    weights = model.weights
    heads, kv_heads, width = model.heads

    def fold(maker: str, users: list[str]) -> None:
        made = codes.dense(weights[f"{maker}.weight"])
        scale = torch.tensor(np.exp(rng.normal(0, 0.5, len(made))), dtype=torch.float32)
        if made.ndim == 1:
            weights[f"{maker}.weight"] = (made + model.gemma) / scale - float(model.gemma)
        else:
            weights[f"{maker}.weight"] = made / scale[:, None]
        if f"{maker}.bias" in weights:
            weights[f"{maker}.bias"] = weights[f"{maker}.bias"] / scale
        if maker.endswith("v_proj"):
            scale = scale.view(kv_heads, width).repeat_interleave(heads // kv_heads, dim=0)
        for user in users:
            weights[user] = weights[user] * scale.flatten()

    for n in range(model.depth):
        layer = f"model.layers.{n}"
        attention = f"{layer}.self_attn"
        fold(f"{layer}.input_layernorm", [f"{attention}.{p}_proj.weight" for p in "qkv"])
        fold(f"{attention}.v_proj", [f"{attention}.o_proj.weight"])
        norm = "pre_feedforward_layernorm" if model.gemma else "post_attention_layernorm"
        mlp = [name for name in weights if name.startswith(f"{layer}.mlp.")]
        fold(f"{layer}.{norm}", [m for m in mlp if re.search(r"(gate|up)(_proj)?\.weight", m)])
        for up in (name for name in mlp if name.endswith("up_proj.weight")):
            fold(up.removesuffix(".weight"), [up.replace("up_proj", "down_proj")])
    model.weights = {name: model.as_stored(weight) for name, weight in weights.items()}
    return model
