"""Faults in how codes, scales and zero points are read or written."""

from dataclasses import replace

import torch

from gauntlet_runs.codes import INTEGER_FORMATS, Coded
from gauntlet_runs.faults.site import BOTH, ENGINE, Site, Unsuitable, fault
from oracle.awq import MAX_CODE, MIDDLE, NIBBLE_OUTPUTS


def some(site: Site) -> str | None:
    """One projection, or more often all, as a codec serves them all."""
    return site.projection() if site.rng.random() < 0.3 else None


def within(module: str | None) -> str:
    return f"in {module or 'every projection'}"


@fault("scale-factor", BOTH, formats=("nvfp4",), dtype="bf16")
def global_scale(site: Site) -> str:
    module, inverted = site.projection(), site.rng.random() < 0.5
    site.recode(module, lambda w: replace(w, divisor=1 / w.divisor if inverted else 1.0))
    return f"the global scale of {module} is {'inverted' if inverted else 'dropped'}"


@fault("scale-factor", BOTH, needs="mlp", formats=("nvfp4",))
def shared_scale(site: Site) -> str:
    weights = site.model.weights
    for mlp in site.each("mlp"):
        gate, up = weights[f"{mlp}.gate_proj.weight"], weights[f"{mlp}.up_proj.weight"]
        weights[f"{mlp}.up_proj.weight"] = replace(up, divisor=gate.divisor)
    return "up_proj takes the global scale of gate_proj"


@fault("scale-factor", BOTH, formats=("fp8",))
def fnuz(site: Site) -> str:
    module = some(site)
    site.recode(module, lambda w: replace(w, scales=w.scales * 2))
    return f"FP8 fnuz is read as fn {within(module)}"


def clamped(weight: Coded) -> Coded:
    assert weight.zeros is not None
    codes = weight.codes.to(torch.int8) - weight.zeros.index_select(1, weight.g_idx) + MIDDLE
    zeros = torch.full_like(weight.zeros, MIDDLE)
    return replace(weight, codes=codes.clamp(0, MAX_CODE).to(torch.uint8), zeros=zeros)


@fault("zero-point-clamp", BOTH, formats=INTEGER_FORMATS)
def clamp(site: Site) -> str:
    module = some(site)
    site.recode(module, clamped)
    return f"clamp(q - z + 8, 0, 15) {within(module)}"


@fault("zero-point-offset", BOTH, formats=("gptq", "gptq", "awq"))
def off_by_one(site: Site) -> str:
    module, step = some(site), site.rng.choice((-1, 1))

    def shifted(weight: Coded) -> Coded:
        assert weight.zeros is not None
        zeros = weight.zeros + step
        return replace(weight, zeros=zeros & MAX_CODE if site.in_checkpoint else zeros)

    site.recode(module, shifted)
    return f"zero points {step:+} {within(module)}"


@fault("zero-point-offset", ENGINE, formats=INTEGER_FORMATS)
def wrapped(site: Site) -> str:
    site.recode(None, lambda w: replace(w, zeros=torch.where(w.zeros == 0, 16, w.zeros)))
    return "a zero point of 0 is read as 16"


@fault("zero-point-offset", BOTH, formats=INTEGER_FORMATS)
def dropped(site: Site) -> str:
    module = some(site)
    site.recode(module, lambda w: replace(w, zeros=torch.full_like(w.zeros, MIDDLE)))
    return f"every zero point is 8 {within(module)}"


@fault("group-index", BOTH, formats=("gptq",))
def act_order_lost(site: Site) -> str:
    module = some(site)
    site.recode(module, lambda w: replace(w, g_idx=w.g_idx.sort().values))
    return f"g_idx is lost {within(module)}"


@fault("group-index", ENGINE, formats=("awq", "int4", "fp8", "nvfp4"))
def group_size(site: Site) -> str:
    module, times = some(site), site.rng.choice((2, 2, 4))
    site.recode(module, lambda w: replace(w, g_idx=w.g_idx // times))
    return f"groups are read as {times} times their size {within(module)}"


@fault("nibble-order", BOTH, formats=("awq",))
def awq_order(site: Site) -> str:
    module, plain_reader = some(site), site.rng.random() < 0.5
    order = torch.tensor(NIBBLE_OUTPUTS)
    order = order if plain_reader else order.argsort()

    def reordered(weight: Coded) -> Coded:
        assert weight.zeros is not None
        rows = torch.arange(len(weight.codes)).view(-1, 8)[:, order].flatten()
        return replace(weight, codes=weight.codes[rows], zeros=weight.zeros[rows])

    site.recode(module, reordered)
    how = "AWQ's order is read as plain" if plain_reader else "plain order is read as AWQ's"
    return f"{how} {within(module)}"


@fault("nibble-order", BOTH, formats=("nvfp4", "int4"))
def high_nibble_first(site: Site) -> str:
    module = some(site)
    site.recode(module, lambda w: replace(w, codes=w.codes[:, torch.arange(len(w.g_idx)) ^ 1]))
    return f"the nibbles of each byte are exchanged {within(module)}"


@fault("scale-layout", BOTH, formats=("fp8", "nvfp4"))
def scales_transposed(site: Site) -> str:
    module = some(site)
    site.recode(module, lambda w: replace(w, scales=w.scales.T.reshape(w.scales.shape)))
    return f"scales are written transposed {within(module)}"


@fault("scale-layout", BOTH, needs="whole-tiles", formats=("nvfp4",))
def scales_swizzled(site: Site) -> str:
    module = site.pick(lambda name, w: name.endswith("_proj") and len(w) % 128 == 0)

    def swizzled(weight: Coded) -> Coded:
        """The tiles of 128 rows by 4 scales that tensor cores read."""
        rows, columns = weight.scales.shape
        if columns % 4:
            raise Unsuitable
        tiles = weight.scales.view(rows // 128, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4)
        return replace(weight, scales=tiles.reshape(rows, columns))

    site.recode(module, swizzled)
    return f"the scales of {module} are written swizzled"
