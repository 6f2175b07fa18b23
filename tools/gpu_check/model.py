"""Writes a bf16 Llama checkpoint of seeded random weights, about as fast as the disk takes it."""

import json
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path

# Weights repeat after this many. It is prime, so no two rows of a matrix are alike.
PERIOD = 1_000_003


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocab: int
    prompt_tokens: int
    decode_tokens: int

    def embedding_bytes(self) -> int:
        return 2 * self.vocab * self.hidden


LLAMA_8B = Shape(32, 4096, 14336, 32, 8, 128256, prompt_tokens=512, decode_tokens=128)
TINY = Shape(2, 128, 256, 4, 2, 300, prompt_tokens=16, decode_tokens=4)


def tensors(s: Shape) -> dict[str, list[int]]:
    kv = s.hidden // s.heads * s.kv_heads
    layer = {
        "input_layernorm": [s.hidden],
        "self_attn.q_proj": [s.hidden, s.hidden],
        "self_attn.k_proj": [kv, s.hidden],
        "self_attn.v_proj": [kv, s.hidden],
        "self_attn.o_proj": [s.hidden, s.hidden],
        "post_attention_layernorm": [s.hidden],
        "mlp.gate_proj": [s.intermediate, s.hidden],
        "mlp.up_proj": [s.intermediate, s.hidden],
        "mlp.down_proj": [s.hidden, s.intermediate],
    }
    modules = {"model.embed_tokens": [s.vocab, s.hidden]}
    for index in range(s.layers):
        modules |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
    modules |= {"model.norm": [s.hidden], "lm_head": [s.vocab, s.hidden]}
    return {f"{name}.weight": size for name, size in modules.items()}


def bf16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write(shape: Shape, folder: Path) -> None:
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocab,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))

    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in tensors(shape).items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    rng = random.Random(0)
    noise = b"".join(bf16(rng.gauss(0.0, 0.02)) for _ in range(PERIOD))
    twice = memoryview(noise + noise)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in tensors(shape).values():
            if len(size) == 1:
                file.write(bf16(1.0) * size[0])
                continue
            first, count = rng.randrange(PERIOD), math.prod(size)
            for done in range(0, count, PERIOD):
                file.write(twice[2 * first : 2 * (first + min(PERIOD, count - done))])
