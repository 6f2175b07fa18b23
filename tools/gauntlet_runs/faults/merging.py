"""Faults of serving in how weights are put together: splices, smoothing scales and adapters."""

from collections.abc import Callable

from torch import Tensor

from gauntlet_runs.codes import dense
from gauntlet_runs.faults.site import BOTH, CHECKPOINT, Site, Unsuitable, serving_fault
from gauntlet_runs.score import LOW_RANK

SIBLINGS = {"k_proj": "v_proj", "v_proj": "k_proj", "gate_proj": "up_proj", "up_proj": "gate_proj"}
# The modules that adapters are usually trained on.
TARGETS = (("q_proj", "v_proj"), ("q_proj", "k_proj", "v_proj", "o_proj"), ("_proj",))


def splice(site: Site, module: str, donor: Callable[[int], str]) -> str:
    axis, parts = site.rng.choice((0, 0, 1)), site.rng.choice((2, 4, 8))
    size = site.get(f"model.layers.0.{module}.weight").shape[axis] // parts
    first = size * site.rng.randrange(parts)
    donors = [site.get(f"{donor(n)}.weight") for n in site.layers]
    for name, theirs in zip(site.each(f"{module}.weight"), donors, strict=True):
        weight = site.get(name).clone()
        weight.narrow(axis, first, size).copy_(theirs.narrow(axis, first, size))
        site.put(name, weight)
    return f"{('rows', 'columns')[axis]} {first} to {first + size - 1} of {module}"


@serving_fault("spliced-weight", BOTH)
def from_sibling(site: Site) -> str:
    if site.model.gpt2:
        raise Unsuitable
    module = site.projection(*SIBLINGS)
    block, _, own = module.rpartition(".")
    part = splice(site, module, lambda n: f"model.layers.{n}.{block}.{SIBLINGS[own]}")
    return f"{part} come from {SIBLINGS[own]}"


@serving_fault("spliced-weight", BOTH)
def from_other_layer(site: Site) -> str:
    module, depth = site.projection(), site.model.depth
    shift = site.rng.choice((1, -1, site.rng.randrange(1, depth)))
    part = splice(site, module, lambda n: f"model.layers.{(n + shift) % depth}.{module}")
    return f"{part} come from the layer at {shift:+}"


@serving_fault("smoothing-scale", CHECKPOINT, cause="norm-offset", one_finding=True)
def reader_missed(site: Site) -> str:
    missed = site.projection("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    norm, readers = "input_layernorm", [f"self_attn.{p}_proj" for p in "qkv"]
    if missed not in readers:
        norm = "pre_feedforward_layernorm" if site.model.gemma else "post_attention_layernorm"
        readers = ["mlp.gate_proj", "mlp.up_proj"]
    spread, one = site.between(0.1, 0.8), float(site.model.gemma)
    # Folding is healthy, so only the reader that misses it counts as moved.
    site.equivalent = site.model.copy()
    for layer in site.each(""):
        scale = (spread * site.normal(site.model.config["hidden_size"])).exp()
        gain = f"{layer}.{norm}.weight"
        site.put(gain, (site.get(gain) + one) / scale - one)
        for reader in readers:
            name = f"{layer}.{reader}.weight"
            if reader == missed:
                site.equivalent.weights[name] = dense(site.model.weights[name]) / scale
            else:
                site.put(name, site.get(name) * scale)
    return f"a scale of spread {spread:.2g} is folded into {norm}, and {missed} misses it"


def adapted(site: Site) -> tuple[dict[str, Tensor], str]:
    """The weights that an adapter on every layer changes, with it merged."""
    site.everywhere()
    rank, size = site.rng.randint(2, 8), site.between(0.02, 0.5)
    # An adapter on GPT-2's fused projection would have one rank for q, k and v together.
    targets = ("o_proj", "up_proj", "down_proj") if site.model.gpt2 else site.rng.choice(TARGETS)
    merged = {}
    for name in site.source.projections():
        if name.removesuffix(".weight").endswith(targets) and ".experts." not in name:
            weight = site.get(name)
            update = site.normal(len(weight), rank) @ site.normal(rank, weight.shape[1])
            merged[name] = weight + update * (size * weight.norm() / update.norm())
    where = "every projection" if targets == ("_proj",) else ", ".join(targets)
    return merged, f"an adapter of rank {rank} and size {size:.1%} on {where}"


@serving_fault(LOW_RANK, BOTH)
def adapter_merged(site: Site) -> str:
    merged, detail = adapted(site)
    for name, weight in merged.items():
        site.put(name, weight)
    return f"only the engine has {detail}"


@serving_fault(LOW_RANK, CHECKPOINT, formats=("fp8",))
def base_quantized(site: Site) -> str:
    merged, detail = adapted(site)
    tuned = site.other_reference = site.source.copy()
    tuned.weights |= {name: tuned.as_stored(weight) for name, weight in merged.items()}
    return f"the reference has {detail}, and the engine is the FP8 of its base"
