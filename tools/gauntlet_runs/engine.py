"""A forward pass for Llama, Qwen3, Qwen3-MoE, Gemma3 and GPT-2, as a list of named stages.

Only attention mixes tokens, so only it runs pass by pass, through its cache.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from gauntlet_runs import gpt2
from gauntlet_runs.arithmetic import PLAIN, Arithmetic
from gauntlet_runs.attention import Attention
from gauntlet_runs.codes import Coded
from gauntlet_runs.model import EMBEDDING, HEAD, Model
from gauntlet_runs.rounding import DTYPES, Rounding
from oracle.folder import sort_metadata

Values = dict[str, Tensor]
IDS = "input_ids"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
SOFTMAX = partial(torch.softmax, dim=-1)
# Which stages a trace holds: all, those that forward hooks see, the layers' outputs with the two
# ends of the model, or the layers' outputs alone.
TAPS: dict[str, Callable[[str], bool]] = {
    "full": lambda name: True,
    "hooks": lambda name: not name.endswith((".input", "_rope", "_cache", ".q", ".k", ".v")),
    "hidden": lambda name: name.count(".") <= 2,
    "layers": lambda name: name.count(".") == 2,
}


@dataclass(frozen=True)
class Stage:
    name: str
    compute: Callable[..., Tensor]
    inputs: tuple[str, ...]


@dataclass
class Layer:
    attention: Attention
    eps: float
    activation: str
    renormalise: bool
    f16_squares: bool = False
    scoring: Callable[[Tensor], Tensor] = SOFTMAX


def third(part: str, fused: Tensor) -> Tensor:
    return fused.chunk(3, 1)["qkv".index(part)].contiguous()


class Engine:
    def __init__(
        self, model: Model, rounding: Rounding, prefill: int, arithmetic: Arithmetic = PLAIN
    ) -> None:
        self.arithmetic = arithmetic
        self.model, self.rounding, self.prefill = model, rounding, prefill
        self.layers = [self.layer(n) for n in range(model.depth)]
        self.final_eps: float = model.config["rms_norm_eps"]
        self.embedding_scale = math.sqrt(model.config["hidden_size"]) if model.gemma else 1.0
        # A stage's output is replaced by `edits[name](output, every earlier stage)`.
        self.edits: dict[str, Callable[[Tensor, Values], Tensor]] = {}
        # Stages whose edited output is kept and recorded in f32.
        self.unrounded: set[str] = set()
        self.stages = {stage.name: stage for stage in self.graph()}

    def layer(self, n: int) -> Layer:
        config, (heads, kv_heads, width) = self.model.config, self.model.heads
        slides = self.model.gemma and config["layer_types"][n] == "sliding_attention"
        attention = Attention(
            self.rounding,
            self.prefill,
            width,
            {} if self.model.gpt2 else self.model.rope(n),
            scale=config.get("query_pre_attn_scalar", width) ** -0.5,
            window=config["sliding_window"] if slides else None,
            kv_head=torch.arange(heads) // (heads // kv_heads),
            arithmetic=self.arithmetic,
            format=self.arithmetic.caches[n] if self.arithmetic.caches else None,
        )
        activation = config.get("hidden_activation") or config["hidden_act"]
        return Layer(attention, config["rms_norm_eps"], activation, config.get("norm_topk_prob", 0))

    def weight(self, name: str) -> Tensor:
        weight, r = self.model.weights[name], self.rounding
        return r(weight.decoded, r.dequantized_weights) if isinstance(weight, Coded) else r(weight)

    def embed(self, ids: Tensor) -> Tensor:
        r, table = self.rounding, self.model.weights[EMBEDDING]
        assert not isinstance(table, Coded)
        return r(r(table[ids]) * r(torch.tensor(self.embedding_scale), r.embedding_scale))

    def positions(self, ids: Tensor) -> Tensor:
        return self.weight("model.embed_positions.weight")[: len(ids)]

    def norm(self, name: str, layer: Layer | None, x: Tensor) -> Tensor:
        r, gain = self.rounding, self.weight(f"{name}.weight") + self.model.gemma
        rows = x.reshape(len(x), -1, len(gain))
        if self.model.gpt2:
            rows = rows - rows.mean(-1, keepdim=True)
        squares = rows.square()
        if layer and layer.f16_squares:
            squares = squares.half().float()
        eps = layer.eps if layer else self.final_eps
        unit = rows * torch.rsqrt(squares.mean(-1, keepdim=True) + eps)
        out = r(unit, r.norm_twice) * gain
        if self.model.gpt2:
            out = r(out, r.norm_twice) + self.weight(f"{name}.bias")
        return r(out).flatten(1)

    def project(self, name: str, x: Tensor) -> Tensor:
        r = self.rounding
        tied = name == "lm_head" and HEAD not in self.model.weights
        weight = self.weight(EMBEDDING if tied else f"{name}.weight")
        wide = r.activation == "epilogue" and name.endswith(("gate_proj", "up_proj"))
        wide |= r.f32_logits and name == "lm_head"
        if self.arithmetic.activations and name.endswith("_proj"):
            x = self.arithmetic.quantized_input(x, self.model.weights.get(f"{name}.input_scale"))
            x = r(x, r.dequantized_weights)
        linear = self.arithmetic.linear
        if r.split_k > 1 and not wide:
            slices = zip(x.chunk(r.split_k, 1), weight.chunk(r.split_k, 1), strict=True)
            out = torch.stack([r(linear(part, columns)) for part, columns in slices]).sum(0)
        else:
            out = linear(x, weight)
        if f"{name}.bias" in self.model.weights:
            out = r(out, r.bias_after and not wide) + self.weight(f"{name}.bias")
        return r(out, not wide)

    def gated(self, layer: Layer, gate: Tensor, up: Tensor) -> Tensor:
        r = self.rounding
        return r(r(ACTIVATIONS[layer.activation](gate), r.activation == "rounded") * up)

    def activated(self, layer: Layer, x: Tensor) -> Tensor:
        return self.rounding(ACTIVATIONS[layer.activation](x))

    def experts(self, name: str, layer: Layer, x: Tensor, logits: Tensor) -> Tensor:
        r = self.rounding
        shares, chosen = layer.scoring(logits).topk(self.model.config["num_experts_per_tok"])
        if layer.renormalise:
            shares = shares / shares.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, rank = torch.where(chosen == expert)
            module = f"{name}.experts.{expert}"
            gate, up = (self.project(f"{module}.{p}_proj", x[tokens]) for p in ("gate", "up"))
            y = self.project(f"{module}.down_proj", self.gated(layer, gate, up))
            y = r(y * r(shares[tokens, rank, None], r.experts), r.experts)
            out[tokens] = r(out[tokens] + y, r.experts)
        return r(out)

    def add(self, stream: Tensor, branch: Tensor) -> Tensor:
        r = self.rounding
        return r(r(stream, r.residual != "f32") + branch, r.residual == "rounded")

    def graph(self) -> list[Stage]:
        stages: list[Stage] = []

        def stage(name: str, compute: Callable[..., Tensor], *inputs: str) -> str:
            stages.append(Stage(name, compute, inputs))
            return name

        def project(name: str, x: str) -> str:
            return stage(name, partial(self.project, name), x)

        def norm(name: str, layer: Layer | None, x: str) -> str:
            return stage(name, partial(self.norm, name, layer), x)

        stream = stage("model.embed_tokens", self.embed, IDS)
        if self.model.gpt2:
            positions = stage("model.embed_positions", self.positions, IDS)
            stream = stage("model.embeddings", self.add, stream, positions)
        for n, layer in enumerate(self.layers):
            here = f"model.layers.{n}"
            at, mlp, attention = f"{here}.self_attn", f"{here}.mlp", layer.attention
            x = norm(f"{here}.input_layernorm", layer, stream)
            q, k, v = (project(f"{at}.{p}_proj", x) for p in "qkv")
            if f"{at}.q_norm.weight" in self.model.weights:
                q, k = norm(f"{at}.q_norm", layer, q), norm(f"{at}.k_norm", layer, k)
            if self.model.gpt2:
                fused = stage(f"{at}.qkv_proj", lambda *parts: torch.cat(parts, 1), q, k, v)
                q, k, v = (stage(f"{at}.{p}", partial(third, p), fused) for p in "qkv")
            else:
                q = stage(f"{at}.q_rope", attention.rotate, q)
                k = stage(f"{at}.k_rope", attention.rotate, k)
            stage(f"{at}.k_cache", partial(attention.read_back, "k"), k)
            stage(f"{at}.v_cache", partial(attention.read_back, "v"), v)
            x = project(f"{at}.o_proj", stage(f"{at}.o_proj.input", attention.attend, q, k, v))
            second_norm = f"{here}.post_attention_layernorm"
            if self.model.gemma:
                x, second_norm = norm(second_norm, layer, x), f"{here}.pre_feedforward_layernorm"
            stream = stage(f"{second_norm}.input", self.add, stream, x)
            x = norm(second_norm, layer, stream)
            if f"{mlp}.gate.weight" in self.model.weights:
                x = stage(mlp, partial(self.experts, mlp, layer), x, project(f"{mlp}.gate", x))
            elif self.model.gpt2:
                x = stage(
                    f"{mlp}.act", partial(self.activated, layer), project(f"{mlp}.up_proj", x)
                )
                x = stage(mlp, torch.clone, project(f"{mlp}.down_proj", x))
            else:
                gate, up = project(f"{mlp}.gate_proj", x), project(f"{mlp}.up_proj", x)
                x = stage(f"{mlp}.down_proj.input", partial(self.gated, layer), gate, up)
                x = stage(mlp, torch.clone, project(f"{mlp}.down_proj", x))
            if self.model.gemma:
                x = norm(f"{here}.post_feedforward_layernorm", layer, x)
            stream = stage(here, self.add, stream, x)
        project("lm_head", norm("model.norm", None, stream))
        return stages

    def walk(self, given: Values, first_layer: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Yields each stage's output. Where `given` holds a stage, later ones read that instead."""
        values, names = dict(given), list(self.stages)
        start = names.index(f"model.layers.{first_layer - 1}") + 1 if first_layer else 0
        for name in names[start:]:
            stage = self.stages[name]
            out = stage.compute(*(values[source] for source in stage.inputs))
            if name in self.edits:
                out = self.rounding(
                    self.edits[name](out.clone(), values), name not in self.unrounded
                )
            if name in self.arithmetic.bf16_stages:
                out = out.bfloat16().float()
            values.setdefault(name, out)
            yield name, out

    def run(self, ids: list[int], taps: Collection[str] | None = None) -> Values:
        given = {IDS: torch.tensor(ids)}
        return given | {name: x for name, x in self.walk(given) if taps is None or name in taps}

    def taps(self, kind: str) -> list[str]:
        unseen = gpt2.FUSED if self.model.gpt2 else ()
        return [name for name in self.stages if TAPS[kind](name) and not name.endswith(unseen)]

    def recorded(self, name: str, value: Tensor) -> Tensor:
        """A stage as a trace holds it."""
        if (
            name == IDS
            or name in self.unrounded
            or (name == "lm_head" and self.rounding.f32_logits)
        ):
            return value
        if name in self.arithmetic.bf16_stages and self.arithmetic.stored_as_bf16:
            return value.bfloat16()
        return value.to(DTYPES[self.rounding.dtype])

    def save(self, values: Values, path: Path, widened: bool = False, batch: bool = False) -> None:
        tensors = {}
        for name, value in values.items():
            value = self.recorded(name, value)
            value = value.float() if widened and name != IDS else value
            value = self.arithmetic.exported(value) if name == "lm_head" else value
            tensors[self.model.stage_name(name)] = (
                (value[None] if batch else value).contiguous().clone()
            )
        producer = f"PyTorch, {self.rounding.dtype}"
        save_file(tensors, path, {"prefill": str(self.prefill), "producer": producer})
        sort_metadata(path)
