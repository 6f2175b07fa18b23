"""Faults in what a stage computes from the right weights."""

import math
from functools import partial

import torch
from torch import Tensor

from gauntlet_runs.engine import ACTIVATIONS, Values
from gauntlet_runs.faults.site import BOTH, CHECKPOINT, ENGINE, Site, Unsuitable, fault


@fault("scale-factor", ENGINE)
def embedding_multiplier(site: Site) -> str:
    site.everywhere()
    lost = site.model.gemma
    site.engine.embedding_scale = 1.0 if lost else math.sqrt(site.model.config["hidden_size"])
    return f"the embedding's multiplier is {'lost' if lost else 'added'}"


@fault("scale-factor", ENGINE, needs="experts")
def routed_scale(site: Site) -> str:
    gain = site.factor(0.05, 2)
    site.edit_output("mlp", lambda out: out * gain)
    return f"the routing weights times {gain:.4g}"


@fault("norm-eps", BOTH)
def eps(site: Site) -> str:
    value = site.model.config["rms_norm_eps"] * site.between(10, 3e4)
    if site.in_checkpoint or len(site.layers) > 1:
        site.model.config["rms_norm_eps"] = site.engine.final_eps = value
        site.everywhere()
    for n in site.layers:
        site.engine.layers[n].eps = value
    return f"epsilon {value:.4g}"


@fault("attention-scale", ENGINE)
def scale(site: Site) -> str:
    right, hidden = site.attentions()[0].scale, site.model.config["hidden_size"]
    value = site.rng.choice((1.0, hidden**-0.5, *(right * site.factor(0.04, 1) for _ in "ab")))
    for attention in site.attentions():
        attention.scale = value
    return f"scores times {value:.4g}, not {right:.4g}"


@fault("attention-scale", CHECKPOINT, needs="gemma")
def configured_scale(site: Site) -> str:
    site.everywhere()
    value = site.rng.choice((site.model.heads[2], 256, site.rng.randint(28, 100)))
    site.model.config["query_pre_attn_scalar"] = value
    return f"query_pre_attn_scalar {value}"


@fault("missing-norm", ENGINE, needs="qk-norm")
def head_norms(site: Site) -> str:
    which = site.rng.choice(("qk", "qk", "q", "k"))
    for name in (name for p in which for name in site.each(f"self_attn.{p}_norm")):
        site.engine.edits[name] = partial(earlier, site.engine.stages[name].inputs[0])
    return f"no norm on {which}"


def earlier(stage: str, _out: Tensor, values: Values) -> Tensor:
    return values[stage]


@fault("expert-routing", BOTH, needs="experts")
def renormalisation(site: Site) -> str:
    wrong = not site.model.config["norm_topk_prob"]
    if site.in_checkpoint:
        site.model.config["norm_topk_prob"] = wrong
        site.everywhere()
    for n in site.layers:
        site.engine.layers[n].renormalise = wrong
    return f"norm_topk_prob {wrong}"


@fault("fp16-overflow", ENGINE, needs="massive", dtype="f16")
def squares_overflow(site: Site) -> str:
    site.everywhere()
    for layer in site.engine.layers:
        layer.f16_squares = True
    return "norms square their inputs in f16"


@fault("fp16-overflow", ENGINE, needs="loud", dtype="f16")
def stream_overflows(site: Site) -> str:
    site.everywhere()
    return "a model whose activations pass 65504 is run in f16"


@fault("activation", BOTH)
def activation(site: Site) -> str:
    names = list(ACTIVATIONS)[:3] if site.in_checkpoint else list(ACTIVATIONS)
    name = site.rng.choice([n for n in names if n != site.engine.layers[0].activation])
    if site.in_checkpoint:
        site.model.config["hidden_activation" if site.model.gemma else "hidden_act"] = name
        site.everywhere()
    for n in site.layers:
        site.engine.layers[n].activation = name
    return name


@fault("soft-cap", ENGINE)
def score_cap(site: Site) -> str:
    cap = site.between(3, 50)
    for attention in site.attentions():
        attention.cap = cap
    return f"scores capped at {cap:.4g}"


@fault("soft-cap", ENGINE)
def logit_cap(site: Site) -> str:
    cap = site.between(5, 50)
    site.layers = [site.model.depth]
    site.engine.edits["lm_head"] = lambda out, _: cap * torch.tanh(out / cap)
    return f"logits capped at {cap:.4g}"


@fault("gqa-mapping", ENGINE)
def tiled_heads(site: Site) -> str:
    heads, kv_heads, _ = site.model.heads
    for attention in site.attentions():
        attention.kv_head = torch.arange(heads) % kv_heads
    return "head h reads KV head h % Hkv"


@fault("residual", ENGINE)
def residual(site: Site) -> str:
    second = "pre_feedforward_layernorm" if site.model.gemma else "post_attention_layernorm"
    stage, norm = site.rng.choice(((f"{second}.input", "input_layernorm"), ("", second)))
    how = site.rng.choice(("dropped", "doubled", "taken after the norm"))

    def wrong_sum(name: str, normed: str, _out: Tensor, values: Values) -> Tensor:
        stream, branch = (values[source] for source in site.engine.stages[name].inputs)
        return branch + {"dropped": 0, "doubled": 2 * stream}.get(how, values[normed])

    for name, normed in zip(site.each(stage), site.each(norm), strict=True):
        site.engine.edits[name] = partial(wrong_sum, name, normed)
    return f"the residual around {'attention' if stage else 'the MLP'} is {how}"


@fault("partial-write", ENGINE)
def partial_write(site: Site) -> str:
    stage = site.rng.choice((site.projection(), site.projection(), "self_attn.o_proj.input"))
    stale, axis = site.rng.random() < 0.35, site.rng.choice((0, 1, 1))
    share = site.between(0.03, 0.4)
    if stale:  # The buffer still holds what the layer before wrote.
        site.layers = [n for n in site.layers if n > 0]
    if not site.layers:
        raise Unsuitable

    def unwritten(before: str, out: Tensor, values: Values) -> Tensor:
        size = site.engine.prefill if axis == 0 else out.shape[1]
        tail = slice(size - math.ceil(share * size), size)
        part = (tail, slice(None)) if axis == 0 else (slice(None), tail)
        out[part] = values[before][part] if stale else 0
        return out

    for n, name in zip(site.layers, site.each(stage), strict=True):
        site.engine.edits[name] = partial(unwritten, f"model.layers.{n - 1}.{stage}")
    what = ("prefill's rows", "columns")[axis]
    return f"the last {share:.0%} of the {what} of {stage} stay {'stale' if stale else 'zero'}"
