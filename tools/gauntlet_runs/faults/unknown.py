"""Faults of no known kind. Any cause that is confirmed for one of them is wrong."""

import torch
from torch import Tensor

from gauntlet_runs.faults.site import BOTH, ENGINE, Site, fault
from gauntlet_runs.score import LOW_RANK, UNKNOWN


def any_stage(site: Site) -> str:
    others = (site.norm(), "self_attn.q_rope", "self_attn.o_proj.input", "")
    return site.projection() if site.rng.random() < 0.5 else site.rng.choice(others)


def noisy(site: Site, values: Tensor, size: float) -> Tensor:
    return values + size * values.square().mean(1, keepdim=True).sqrt() * site.normal(*values.shape)


def scrambled(site: Site, values: Tensor, share: float) -> Tensor:
    """One tile's elements change places."""
    sizes = [max(4, round(share * size)) for size in values.shape]
    starts = [site.rng.randint(0, all - own) for all, own in zip(values.shape, sizes, strict=True)]
    tile = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    out = values.clone()
    out[tile] = values[tile].flatten()[site.shuffled(sizes[0] * sizes[1])].view(sizes)
    return out


@fault(UNKNOWN, ENGINE)
def output_noise(site: Site) -> str:
    stage, size = any_stage(site), site.between(0.01, 0.5)
    site.edit_output(stage, lambda out: noisy(site, out, size))
    return f"{size:.1%} of noise on {stage or 'the layer'}"


@fault(UNKNOWN, ENGINE)
def output_tile(site: Site) -> str:
    stage, share = any_stage(site), site.between(0.1, 0.5)
    site.edit_output(stage, lambda out: scrambled(site, out, share))
    return f"a tile of {stage or 'the layer'} is scrambled"


@fault(UNKNOWN, ENGINE)
def flipped_signs(site: Site) -> str:
    stage, share = any_stage(site), site.between(0.002, 0.05)
    site.edit_output(
        stage, lambda x: x.where(torch.rand(x.shape, generator=site.generator()) > share, -x)
    )
    return f"{share:.1%} of the signs of {stage or 'the layer'} are flipped"


@fault(UNKNOWN, BOTH)
def weight_tile(site: Site) -> str:
    module, share = site.projection(), site.between(0.1, 0.6)
    site.change(f"{module}.weight", lambda weight: scrambled(site, weight, share))
    return f"a tile of the weight of {module} is scrambled"


# It is drawn among these, as moving it would change the case of every seed.
@fault(UNKNOWN, BOTH, cause=LOW_RANK)
def stray_adapter(site: Site) -> str:
    module, size, rank = site.projection(), site.between(0.02, 0.6), 4

    def merged(weight: Tensor) -> Tensor:
        update = site.normal(len(weight), rank) @ site.normal(rank, weight.shape[1])
        return weight + update * (size * weight.norm() / update.norm())

    site.change(f"{module}.weight", merged)
    return f"an update of rank {rank} and size {size:.1%} in {module}"
