"""Faults in which weights are loaded, and how they are laid out."""

from functools import partial

import torch
from torch import Tensor

from gauntlet_runs.faults.site import BOTH, ENGINE, Site, Unsuitable, fault
from gauntlet_runs.model import EMBEDDING, HEAD


@fault("scale-factor", BOTH)
def gain(site: Site) -> str:
    module, value = site.projection(), site.factor(0.01, 3)
    site.change(f"{module}.weight", lambda weight: weight * value)
    return f"{module} times {value:.5g}"


@fault("norm-offset", BOTH)
def plus_one(site: Site) -> str:
    # Gemma's added 1 may be applied twice or not at all. Elsewhere it can only be added.
    offset = site.rng.choice((-1, 1)) if site.model.gemma else 1
    norm = site.rng.choice((site.norm(), None))
    for prefix in site.each(norm or ""):
        for name in site.source.weights:
            if name.startswith(f"{prefix}.") and name.endswith("norm.weight"):
                site.put(name, site.get(name) + offset)
    return f"{norm or 'every norm of the layer'} {offset:+}"


@fault("norm-offset", BOTH)
def stray_smoothing(site: Site) -> str:
    norm, spread = site.pick(lambda name, _: name.endswith("layernorm")), site.between(0.05, 0.7)
    one = float(site.model.gemma)
    site.change(f"{norm}.weight", lambda w: (w + one) * (spread * site.normal(len(w))).exp() - one)
    return f"a smoothing scale of spread {spread:.2g} in {norm}, which nothing undoes"


def initial(site: Site, uniform: bool, like: Tensor) -> Tensor:
    """As torch's Linear starts, or as transformers initialises it."""
    if uniform:
        return (2 * torch.rand(like.shape, generator=site.generator()) - 1) / like.shape[1] ** 0.5
    return site.normal(*like.shape) * site.model.config["initializer_range"]


@fault("unloaded-weight", BOTH)
def random_projection(site: Site) -> str:
    module, uniform = site.projection(), site.rng.random() < 0.4
    site.change(f"{module}.weight", partial(initial, site, uniform))
    return f"{module} is random ({'uniform' if uniform else 'normal'})"


@fault("unloaded-weight", BOTH)
def norm_of_ones(site: Site) -> str:
    norm = site.norm()
    site.change(f"{norm}.weight", torch.zeros_like if site.model.gemma else torch.ones_like)
    return f"{norm} has a gain of 1"


@fault("unloaded-weight", BOTH)
def random_head(site: Site) -> str:
    site.layers = [site.model.depth]
    site.model.config["tie_word_embeddings"] = False
    site.put(HEAD, initial(site, False, site.get(EMBEDDING)))
    return "the head is random"


@fault("tied-head", BOTH, needs="untied")
def tied(site: Site) -> str:
    site.layers = [site.model.depth]
    site.model.config["tie_word_embeddings"] = True
    del site.model.weights[HEAD]
    return "the embedding is used as the head"


@fault("missing-bias", BOTH, needs="biases")
def bias(site: Site) -> str:
    one = site.pick(lambda name, _: f"{name}.bias" in site.source.weights)
    if site.rng.random() < 0.3:
        site.change(f"{one}.bias", lambda values: values[site.shuffled(len(values))])
        return f"the bias of {one} is permuted"
    modules = site.rng.choice(([one], [f"self_attn.{p}_proj" for p in "qkv"]))
    for module in modules:
        site.change(f"{module}.bias", torch.zeros_like)
    return f"no bias in {', '.join(modules)}"


@fault("rank-shard", BOTH)
def first_slice(site: Site) -> str:
    module, ranks = site.projection(), site.rng.choice((2, 2, 4))
    if module.endswith(("o_proj", "down_proj")):
        site.change(f"{module}.weight", lambda w: torch.cat([w.chunk(ranks, 1)[0]] * ranks, 1))
    else:
        site.change_rows(module, lambda w: torch.cat([w.chunk(ranks)[0]] * ranks))
    return f"all {ranks} ranks hold the first slice of {module}"


@fault("rank-shard", ENGINE)
def no_all_reduce(site: Site) -> str:
    module, ranks = site.projection("o_proj", "down_proj"), site.rng.choice((2, 2, 4))
    rank = site.rng.choice((0, site.rng.randrange(ranks)))
    site.change(
        f"{module}.weight", lambda w: w * (torch.arange(w.shape[1]) * ranks // w.shape[1] == rank)
    )
    return f"{module} is the share of rank {rank} of {ranks}"


@fault("expert-order", BOTH, needs="experts")
def sorted_as_strings(site: Site) -> str:
    count = len(site.get("model.layers.0.mlp.gate.weight"))
    for experts in site.each("mlp.experts"):
        for projection in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{experts}.{n}.{projection}.weight" for n in range(count)]
            for name, weight in zip(names, [site.get(n) for n in sorted(names)], strict=True):
                site.put(name, weight)
    return "experts are in the order 0, 1, 10, 11, 2"


def interleaved(rows: Tensor, heads: int, back: bool = False) -> Tensor:
    """GGUF's order: the rows that rope pairs lie next to each other."""
    halves = (-1, 2) if back else (2, -1)
    return rows.reshape(heads, *halves, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


@fault("head-permutation", BOTH)
def permuted(site: Site) -> str:
    which, back = site.rng.choice(("qk", "qk", "q", "k")), site.rng.random() < 0.5
    for p in which:
        heads = site.model.heads["qk".index(p)]
        site.change_rows(f"self_attn.{p}_proj", partial(interleaved, heads=heads, back=back))
    return f"{which} rows are permuted {'from' if back else 'to'} GGUF's order"


@fault("head-permutation", BOTH)
def wrong_head_count(site: Site) -> str:
    heads, kv_heads, width = site.model.heads
    if kv_heads * width % (2 * heads):
        raise Unsuitable
    site.change_rows(
        "self_attn.k_proj", lambda w: interleaved(interleaved(w, heads), kv_heads, back=True)
    )
    return f"k rows are permuted as {heads} heads, and back as {kv_heads}"


@fault("qkv-split", BOTH)
def fused_layout(site: Site) -> str:
    heads, kv_heads, width = site.model.heads
    sizes = [heads * width, kv_heads * width, kv_heads * width]
    parts = torch.arange(sum(sizes)).split(sizes)
    order = torch.cat([part.view(kv_heads, -1) for part in parts], 1).flatten()
    grouped = site.rng.random() < 0.5
    for attention in site.each("self_attn"):
        for kind in ("weight", "bias"):
            names = [f"{attention}.{p}_proj.{kind}" for p in "qkv"]
            if names[0] in site.model.weights:
                fused = torch.cat([site.get(name) for name in names])
                cut = fused[order if grouped else order.argsort()].split(sizes)
                for name, rows in zip(names, cut, strict=True):
                    site.put(name, rows)
    return "stored by KV head, cut as [Q;K;V]" if grouped else "stored as [Q;K;V], cut by KV head"


@fault("swapped-projections", BOTH)
def swapped(site: Site) -> str:
    first, second = site.rng.choice((("gate_proj", "up_proj"), ("k_proj", "v_proj")))
    for layer in site.each(""):
        for name in site.source.weights:
            if name.startswith(f"{layer}.") and f".{first}." in name:
                other = name.replace(first, second)
                ours, theirs = site.get(name), site.get(other)
                site.put(name, theirs)
                site.put(other, ours)
    return f"{first} and {second} are exchanged"


@fault("transposed-weight", BOTH, needs="square")
def transposed(site: Site) -> str:
    module = site.pick(lambda name, w: name.endswith("_proj") and w.shape[0] == w.shape[1])
    site.change(f"{module}.weight", torch.t)
    return f"{module} is transposed"


@fault("wrong-layer-weight", BOTH)
def other_layer(site: Site) -> str:
    module = site.norm() if site.rng.random() < 0.25 else site.projection()
    depth = site.model.depth
    shift = site.rng.choice((1, -1, site.rng.randrange(1, depth)))
    theirs = [site.get(f"model.layers.{(n + shift) % depth}.{module}.weight") for n in site.layers]
    for name, weight in zip(site.each(f"{module}.weight"), theirs, strict=True):
        site.put(name, weight)
    return f"{module} comes from the layer at {shift:+}"
