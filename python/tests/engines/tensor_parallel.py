"""A Llama in the manner of vLLM and SGLang, on two ranks: `FOLDER [FAULT]`.

Its projections are fused and sharded, its layers return `(hidden, residual)`, its batches are
packed, it warms up first, and its logits come from a module beside the model.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn import Module, functional

RANKS = 2
PROMPTS = [[5, 17, 42, 99, 8, 23, 200, 31, 77], [9, 120, 64, 3, 250, 11]]


class Linear(Module):
    def __init__(self, weight, reduces=False):
        super().__init__()
        self.weight, self.reduces = weight, reduces

    def forward(self, x):
        y = x @ self.weight.T
        if self.reduces:
            dist.all_reduce(y)
        return y, None


class Norm(Module):
    def __init__(self, weight, eps):
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, x, residual=None):
        total = x if residual is None else x + residual
        normed = functional.rms_norm(total, total.shape[-1:], self.weight, self.eps)
        return normed if residual is None else (normed, total)


class Attention(Module):
    def __init__(self, config, weight):
        super().__init__()
        parts = [weight(f"self_attn.{name}_proj", 0) for name in "qkv"]
        self.widths, self.config, self.cache = [len(part) for part in parts], config, {}
        self.qkv_proj = Linear(torch.cat(parts))
        self.o_proj = Linear(weight("self_attn.o_proj", 1), reduces=True)

    def rope(self, x, positions):
        half = self.config["head_dim"] // 2
        theta = self.config["rope_parameters"]["rope_theta"]
        angles = positions[:, None, None] * theta ** (-torch.arange(half) / half)
        a, b = x.float().split(half, -1)
        rotated = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
        return torch.cat(rotated, -1).to(x.dtype)

    def forward(self, positions, x, lengths):
        parts = self.qkv_proj(x)[0].split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.config["head_dim"])) for part in parts)
        q, k, outputs = self.rope(q, positions), self.rope(k, positions), []
        for slot, own in enumerate(torch.arange(len(x)).split(lengths)):
            is_new = positions[own[0]] == 0
            new = torch.stack([k[own], v[own]])
            self.cache[slot] = new if is_new else torch.cat([self.cache[slot], new], 1)
            heads = [part.transpose(0, 1) for part in (q[own], *self.cache[slot])]
            attend = functional.scaled_dot_product_attention
            outputs.append(attend(*heads, is_causal=bool(is_new), enable_gqa=True).transpose(0, 1))
        return self.o_proj(torch.cat(outputs).flatten(1))[0]


class Mlp(Module):
    def __init__(self, weight):
        super().__init__()
        parts = [weight(f"mlp.{name}_proj", 0) for name in ("gate", "up")]
        self.gate_up_proj = Linear(torch.cat(parts))
        self.down_proj = Linear(weight("mlp.down_proj", 1), reduces=True)

    def forward(self, x):
        gate, up = self.gate_up_proj(x)[0].chunk(2, -1)
        return self.down_proj(functional.silu(gate) * up)[0]


class Layer(Module):
    def __init__(self, config, weight):
        super().__init__()
        self.self_attn, self.mlp = Attention(config, weight), Mlp(weight)
        for name in ("input_layernorm", "post_attention_layernorm"):
            setattr(self, name, Norm(weight(name), config["rms_norm_eps"]))

    def forward(self, positions, x, residual, lengths):
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x, lengths), residual)
        return self.mlp(x), residual


class Model(Module):
    def __init__(self, config, weight):
        super().__init__()
        self.embed_tokens = torch.nn.Embedding.from_pretrained(weight("embed_tokens"))
        self.layers = torch.nn.ModuleList(
            Layer(config, lambda name, axis=None, n=n: weight(f"layers.{n}.{name}", axis))
            for n in range(config["num_hidden_layers"])
        )
        self.norm = Norm(weight("norm"), config["rms_norm_eps"])

    def forward(self, input_ids, positions, lengths):
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual, lengths)
        return self.norm(x, residual)[0]


class LogitsProcessor(Module):
    def forward(self, x, weight):
        return x @ weight.T


def serve(rank, store, folder, fault):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    config = json.loads(Path(folder, "config.json").read_text())
    stored = load_file(Path(folder, "model.safetensors"))

    def weight(name, axis=None):
        whole = stored[f"model.{name}.weight"]
        return whole if axis is None else whole.chunk(RANKS, axis)[0 if name == fault else rank]

    model, head = Model(config, weight), LogitsProcessor()

    def generate(prompts, steps):
        ids, starts = prompts, [0] * len(prompts)
        for _ in range(steps):
            lengths = [len(row) for row in ids]
            ranges = [torch.arange(at, at + n) for at, n in zip(starts, lengths, strict=True)]
            x = model(torch.tensor([id_ for row in ids for id_ in row]), torch.cat(ranges), lengths)
            logits = head(x[torch.tensor(lengths).cumsum(0) - 1], stored["lm_head.weight"])
            ids, starts = logits.argmax(-1, True).tolist(), [int(row[-1]) + 1 for row in ranges]

    generate([[0] * 64], 1)
    generate([[1, 2, 3, 4]], 2)
    generate(PROMPTS, 3)
    generate([[0]], 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"{scratch}/store", sys.argv[1], "".join(sys.argv[2:]))
        torch.multiprocessing.start_processes(serve, arguments, RANKS, start_method="fork")
