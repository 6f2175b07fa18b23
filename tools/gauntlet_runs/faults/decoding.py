"""Faults of serving in which the decode path has another setting than the prompt's pass."""

from functools import partial

from torch import Tensor

from gauntlet_runs.engine import Engine, Values
from gauntlet_runs.faults.site import ENGINE, Site, serving_fault


def decode_path(site: Site, *ends: str) -> Engine:
    """A second engine, which computes the decoded rows of the stages whose names end so."""
    engine = site.engine
    other = Engine(site.model, engine.rounding, engine.prefill, engine.arithmetic)

    def decoded(name: str, out: Tensor, values: Values) -> Tensor:
        stage = other.stages[name]
        out[engine.prefill :] = stage.compute(*(values[s] for s in stage.inputs))[engine.prefill :]
        return out

    layers = tuple(f"{layer}." for layer in site.each(""))
    for name in engine.stages:
        if name.endswith(ends) and (name.startswith(layers) or len(layers) > 1):
            engine.edits[name] = partial(decoded, name)
    return other


@serving_fault("rope-theta", ENGINE)
def decode_theta(site: Site) -> str:
    theta = site.model.rope(site.layers[0])["rope_theta"] * site.factor(0.5, 50)
    for layer in decode_path(site, "_rope").layers:
        layer.attention.rope = layer.attention.rope | {"rope_theta": theta}
    return f"theta {theta:.6g} in decode"


@serving_fault("attention-scale", ENGINE)
def decode_scale(site: Site) -> str:
    right = site.attentions()[0].scale
    value = site.rng.choice((1.0, right**2, *(right * site.factor(0.1, 1) for _ in "ab")))
    for layer in decode_path(site, "o_proj.input").layers:
        layer.attention.scale = value
    return f"scores times {value:.4g} in decode, not {right:.4g}"


@serving_fault("sliding-window", ENGINE)
def decode_window(site: Site) -> str:
    window = site.rng.randint(3, site.engine.prefill - 3)
    for layer in decode_path(site, "o_proj.input").layers:
        layer.attention.window = window
    return f"a window of {window} in decode"


@serving_fault("norm-eps", ENGINE)
def decode_eps(site: Site) -> str:
    other = decode_path(site, "norm")
    other.final_eps *= site.between(100, 3e4)
    for layer in other.layers:
        layer.eps = other.final_eps
    return f"epsilon {other.final_eps:.4g} in decode"
