"""Faults of rope, masks and the cache."""

from collections.abc import Callable

import torch

from gauntlet_runs.faults.site import BOTH, ENGINE, Site, Unsuitable, fault
from oracle.folder import Json


def change_rope(site: Site, edit: Callable[[Json], Json]) -> None:
    if site.in_checkpoint:
        ropes = {n: edit(site.model.rope(n)) for n in site.layers}
        for n, rope in ropes.items():
            site.model.set_rope(n, rope)
        site.everywhere()
    for attention in site.attentions():
        attention.rope = edit(attention.rope)


@fault("rope-theta", BOTH)
def theta(site: Site) -> str:
    old = site.model.rope(site.layers[0])["rope_theta"]
    new = site.rng.choice((10000.0, old * site.factor(0.2, 50), old * site.factor(0.2, 50)))
    change_rope(site, lambda rope: rope | {"rope_theta": new})
    return f"theta {new:.6g}"


@fault("rope-scaling", BOTH, needs="scaled-rope")
def scaling_missing(site: Site) -> str:
    change_rope(site, lambda rope: {"rope_type": "default", "rope_theta": rope["rope_theta"]})
    return "no scaling"


@fault("rope-scaling", BOTH, needs="scaled-rope")
def scaling_doubled(site: Site) -> str:
    change_rope(site, lambda r: r | {"factor": r["factor"] ** 2} if "factor" in r else r)
    return "the factor squared"


@fault("rope-scaling", BOTH)
def scaling_added(site: Site) -> str:
    if any(attention.rope["rope_type"] != "default" for attention in site.attentions()):
        raise Unsuitable
    kind = site.rng.choice(("linear", "llama3", "yarn"))
    added: Json = {"rope_type": kind, "factor": round(site.between(1.3, 16), 3)}
    if kind != "linear":
        added["original_max_position_embeddings"] = round(site.between(32, 200))
    if kind == "llama3":
        added |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    change_rope(site, lambda rope: rope | added)
    return f"added {added}"


@fault("rope-scaling", ENGINE)
def partial_rotary(site: Site) -> str:
    width = site.model.heads[2] * site.rng.choice((1, 2, 3)) // 4
    for attention in site.attentions():
        attention.rotary_width = width
    return f"only {width} dimensions of each head are rotated"


@fault("rope-scaling", ENGINE)
def bf16_angles(site: Site) -> str:
    for attention in site.attentions():
        attention.bf16_angles = True
    return "frequencies and angles in bf16"


@fault("rope-pairing", ENGINE)
def adjacent_pairs(site: Site) -> str:
    for attention in site.attentions():
        attention.adjacent_pairs = True
    return "adjacent pairs"


@fault("position-offset", ENGINE)
def decode_offset(site: Site) -> str:
    prefill = site.engine.prefill
    offset = site.rng.choice((-1, 1, -prefill, site.rng.randint(2, 60), -site.rng.randint(2, 9)))
    for attention in site.attentions():
        attention.decode_offset = offset
    return f"decoded tokens are rotated at their position {offset:+}"


@fault("causal-mask", ENGINE)
def mask(site: Site) -> str:
    prefill = site.engine.prefill
    chunk = site.rng.randint(prefill // 2, prefill - 2)
    masks = {
        "no mask": lambda q, k: q + k >= 0,
        "each token sees the next": lambda q, k: k <= q + 1,
        "no token but the first sees itself": lambda q, k: k <= (q - 1).clamp(min=0),
        f"the mask of a second chunk, from {chunk}, starts at the first key": lambda q, k: (
            k <= torch.where((q >= chunk) & (q < prefill), q - chunk, q)
        ),
    }
    name = site.rng.choice(list(masks))
    for attention in site.attentions():
        attention.sees = masks[name]
    return name


@fault("sliding-window", ENGINE)
def window_added(site: Site) -> str:
    window = site.rng.randint(3, len(site.ids) - 3)
    for attention in site.attentions():
        attention.window = attention.window or window
    return f"a window of {window} where there is none"


@fault("sliding-window", BOTH, needs="gemma")
def window_wrong(site: Site) -> str:
    wider = site.rng.choice((1, 1, 200))
    if site.in_checkpoint:
        site.model.config["sliding_window"] += wider
        site.everywhere()
    for attention in site.attentions():
        attention.window = attention.window and attention.window + wider
    return "the window is one too wide" if wider == 1 else "the window is ignored"


@fault("kv-cache-slot", ENGINE)
def slots(site: Site) -> str:
    prefill, tokens = site.engine.prefill, range(len(site.ids))
    one, late = site.rng.randrange(1, len(tokens) - 1), site.rng.randrange(prefill, len(tokens))
    earlier = site.rng.randrange(prefill)
    tables = {
        "decoded tokens are written one slot early": [t - (t >= prefill) for t in tokens],
        "decoded tokens are written one slot late": [t + (t >= prefill) for t in tokens],
        f"token {late} is written to slot {earlier}": [earlier if t == late else t for t in tokens],
        f"token {one} is never written": [-1 if t == one else t for t in tokens],
        f"the stride doubles from token {one}": [t + max(t - one, 0) for t in tokens],
    }
    name, caches = site.rng.choice(list(tables)), site.rng.choice(("kv", "kv", "k", "v"))
    for attention in site.attentions():
        attention.slots = dict.fromkeys(caches, tables[name])
    return f"{name}, in {caches}"
