"""The ways in which correct engines compute these families."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from gauntlet_runs.families import routers
from gauntlet_runs.families.block_faults import DELTA_RULES
from gauntlet_runs.families.site import Plant, Site, require
from oracle.trace_hf import DTYPES

CHUNK = 16


def plain(_site: Site) -> str:
    return "as transformers runs it"


def sdpa(site: Site) -> str:
    """That kernel has no sinks and no cap."""
    require(site.family.name not in ("gpt-oss", "gemma2"))
    site.engine.model.set_attn_implementation("sdpa")
    return "sdpa"


def unit(x: Tensor) -> Tensor:
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def by_token(
    held: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Any,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The delta rule, with its state in the type `held` after every token."""
    shape = (*k.shape[::2], k.shape[-1], v.shape[-1])
    state, outputs = torch.zeros(shape) if initial_state is None else initial_state.float(), []
    steps = (x.float().unbind(1) for x in (unit(q), unit(k), v, g, beta))
    for query, key, value, decay, rate in zip(*steps, strict=True):
        state = state * decay.exp()[..., None, None]
        known = (state * key[..., None]).sum(-2)
        state = state + key[..., None] * ((value - known) * rate[..., None])[..., None, :]
        outputs.append((state * query[..., None]).sum(-2) * query.shape[-1] ** -0.5)
        state = state.to(held).float()
    return torch.stack(outputs, 1).to(v.dtype), state


def by_chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Any, **_: Any
) -> tuple[Tensor, Tensor]:
    """The delta rule in chunks, where every product reads 16-bit operands and sums in f32."""

    def narrow(x: Tensor) -> Tensor:
        return x.to(v.dtype).float()

    shape = (*k.shape[::2], k.shape[-1], v.shape[-1])
    state, outputs = torch.zeros(shape) if initial_state is None else initial_state.float(), []
    inputs = (unit(q), unit(k), v, g[..., None], beta[..., None])
    chunks = (x.float().transpose(1, 2).split(CHUNK, 2) for x in inputs)
    for query, key, value, decay, rate in zip(*chunks, strict=True):
        total, identity = decay.cumsum(2), torch.eye(key.shape[2])
        between = (total - total.mT).tril().exp().tril()
        inverse = narrow((identity + (narrow(key * rate) @ key.mT * between).tril(-1)).inverse())
        u = narrow(inverse @ narrow(value * rate))
        w = narrow(inverse @ narrow(key * rate * total.exp()))
        new = u - w @ narrow(state)
        within = narrow(query @ key.mT * between) @ narrow(new)
        outputs.append((query @ narrow(state) * total.exp() + within) * key.shape[-1] ** -0.5)
        last = total[:, :, -1:]
        state = state * last.exp() + key.mT @ narrow(new * (last - total).exp())
    return torch.cat(outputs, 2).transpose(1, 2).to(v.dtype), state


def narrow_state(site: Site) -> str:
    held = site.rng.choice(("bf16", "f16")) if site.dtype == "f32" else site.dtype
    for name in DELTA_RULES:
        site.patch(name, lambda _: partial(by_token, DTYPES[held]))
    return f"the state is in {held}"


def chunked(site: Site) -> str:
    site.patch(DELTA_RULES[0], lambda _: by_chunk)
    return f"chunks of {CHUNK}"


def absorbed(site: Site) -> str:
    """kv_b_proj is folded into the queries and into the output."""
    still = site.setting("qk_nope_head_dim")

    def attend(eager: Any, module: Any, q: Tensor, *args: Any, **kwargs: Any) -> Any:
        weight = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        q = torch.cat([q[..., :still] @ weight[:, :still], q[..., still:]], -1)
        latents, shares = eager(module, q, *args, **kwargs)
        return (latents.transpose(1, 2) @ weight[:, still:].mT).transpose(1, 2), shares

    site.patch("eager_attention_forward", lambda eager: partial(attend, eager))
    for attention in site.every("self_attn"):
        attention.expand_kv = lambda latent, rotary: (torch.cat([latent, rotary], -1), latent)
    return "absorbed"


def quantized_cache(site: Site) -> str:
    kind, update = site.rng.choice(("fp8", "int8")), transformers.DynamicCache.update

    def rounded(x: Tensor) -> Tensor:
        if kind == "fp8":
            return x.to(torch.float8_e4m3fn).to(x.dtype)
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return ((x / scale).round() * scale).to(x.dtype)

    def store(cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return update(cache, rounded(keys), rounded(values), *args, **kwargs)

    site.engine.patches.append((transformers.DynamicCache, "update", store))
    return kind


def quantized_latent(site: Site) -> str:
    return f"{absorbed(site)}, {quantized_cache(site)}"


def narrow_router(site: Site) -> str:
    for gate in site.every("gate", "e_score_correction_bias"):
        gate.forward = partial(routers.route, gate, "", DTYPES[site.dtype])
    return f"the router's scores are in {site.dtype}"


SETUPS: list[Plant] = [
    plain,
    narrow_state,
    absorbed,
    sdpa,
    chunked,
    quantized_latent,
    plain,
    narrow_router,
    quantized_cache,
]
