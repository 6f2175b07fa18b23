"""Faults of serving in narrow types: a wrong scale, or bytes that are read as another type."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gauntlet_runs.arithmetic import LARGEST, SMALLEST
from gauntlet_runs.faults.site import ENGINE, Site, Unsuitable, serving_fault
from gauntlet_runs.rounding import DTYPES


def wrong_scale(site: Site, type: str, clips: bool) -> tuple[float, str]:
    """What multiplies a calibrated scale, and what that does to the values."""
    if clips:
        share = site.between(0.02, 0.35)
        return share, f"clip at {share:.1%} of their calibrated range"
    share = site.between(0.05, 0.5)
    factor = share * LARGEST[type] / (SMALLEST[type] / 2)
    return factor, f"flush to zero below {share:.1%} of their calibrated range"


def rescale_cache(site: Site, clips: bool) -> str:
    caches, which = site.engine.arithmetic.caches, site.rng.choice(("k", "v", "kv"))
    factor, effect = wrong_scale(site, caches[0].type, clips)
    for n, attention in zip(site.layers, site.attentions(), strict=True):
        scales = dict(caches[n].scales or {})
        scales |= {part: scales[part] * factor for part in which}
        attention.format = replace(caches[n], scales=scales)
    return f"the cached {which} {effect}"


def rescale_input(site: Site, clips: bool) -> str:
    module, (factor, effect) = site.projection(), wrong_scale(site, "e4m3", clips)
    site.change(f"{module}.input_scale", lambda scale: scale * factor)
    return f"the inputs of {module} {effect}"


@serving_fault("saturation", ENGINE, setup="calibrated-cache")
def cache_clips(site: Site) -> str:
    return rescale_cache(site, clips=True)


@serving_fault("saturation", ENGINE, setup="calibrated-cache")
def cache_flushes(site: Site) -> str:
    return rescale_cache(site, clips=False)


@serving_fault("saturation", ENGINE, setup="static-activations")
def input_clips(site: Site) -> str:
    return rescale_input(site, clips=True)


@serving_fault("saturation", ENGINE, setup="static-activations")
def input_flushes(site: Site) -> str:
    return rescale_input(site, clips=False)


def misread(written: str, read: str, values: Tensor) -> Tensor:
    """The buffer is sized for the type that is read, and is zero where nothing was written."""
    buffer = torch.zeros(values.numel(), dtype=DTYPES[read])
    buffer.view(DTYPES[written])[: values.numel()] = values.flatten().to(DTYPES[written])
    return buffer.view(values.shape).float()


def misread_stage(site: Site, written: str) -> str:
    stage = site.rng.choice((site.projection(), site.norm(), "self_attn.o_proj.input"))
    site.edit_output(stage, partial(misread, written, site.engine.rounding.dtype))
    return f"{stage} is written as {written} and read as {site.engine.rounding.dtype}"


@serving_fault("misread-type", ENGINE, dtype="f16")
def bf16_as_f16(site: Site) -> str:
    return misread_stage(site, "bf16")


@serving_fault("misread-type", ENGINE, dtype="bf16")
def f16_as_bf16(site: Site) -> str:
    return misread_stage(site, "f16")


@serving_fault("misread-type", ENGINE, dtype="f32")
def halves_as_f32(site: Site) -> str:
    return misread_stage(site, site.rng.choice(("bf16", "f16")))


@serving_fault("misread-type", ENGINE)
def logits_misread(site: Site) -> str:
    written = site.engine.rounding.dtype
    read = site.rng.choice(("f32", "f32", "f16" if written == "bf16" else "bf16"))
    site.layers = [site.model.depth]
    site.engine.edits["lm_head"] = lambda out, _: misread(written, read, out)
    site.engine.unrounded.add("lm_head")
    return f"the logits are written as {written} and read as {read}"


@serving_fault("misread-type", ENGINE, setup="unit-e4m3-cache")
def e4m3_as_e5m2(site: Site) -> str:
    for n, attention in zip(site.layers, site.attentions(), strict=True):
        attention.format = replace(site.engine.arithmetic.caches[n], read_as="e5m2")
    return "the cache is written as E4M3 and read as E5M2"


@serving_fault("scale-factor", ENGINE, setup="bf16-stage-in-f32")
def gain_below_bf16(site: Site) -> str:
    """It would pass if the one bf16 stage set the limits of the others."""
    module, value = site.projection(), site.factor(2e-4, 2e-3)
    if any(stage.endswith(module) for stage in site.engine.arithmetic.bf16_stages):
        raise Unsuitable
    site.change(f"{module}.weight", lambda weight: weight * value)
    return f"{module} times {value:.6g}"
