"""The faults that ports of each new block have."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gauntlet_runs.families import routers
from gauntlet_runs.families.site import Fault, Site, registrar, require

FAULTS: list[Fault] = []
fault = registrar(FAULTS)
DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
# Its sigmoid is 1 in every type, and beside it a sink takes nothing.
LARGE = 1e3


@fault("attention-sink")
def sinks(site: Site) -> str:
    how = site.rng.choice(("left out", "left out", "zero", "scaled"))
    for attention in site.modules("self_attn", "sinks"):
        own = attention.sinks.data
        changed = {"left out": own - LARGE, "zero": own * 0, "scaled": own * attention.scaling}
        own.copy_(changed[how])
    return f"the sinks are {how}"


def lose_state(site: Site, how: str, starts: list[int]) -> str:
    kinds = site.rng.choice((["recurrent"], ["conv"], ["recurrent", "conv"]))
    saved: dict[tuple[int, str], Tensor] = {}

    def before(net: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        for kind in kinds if site.engine.position in starts else ():
            state = getattr(kwargs["cache_params"], f"get_{kind}_state")(net.layer_idx, state_idx=0)
            if site.engine.position == starts[0]:
                saved[net.layer_idx, kind] = state.clone()
            state.copy_(saved[net.layer_idx, kind]) if how == "stale" else state.zero_()

    require(starts)
    for net in site.modules("linear_attn"):
        net.register_forward_pre_hook(before, with_kwargs=True)
    return f"the {' and '.join(kinds)} state is {how} at {starts}"


@fault("recurrent-state")
def state_into_decode(site: Site) -> str:
    return lose_state(site, "zero", [site.prefill])


@fault("recurrent-state")
def state_in_decode(site: Site) -> str:
    steps = [start for start in site.starts if start >= site.prefill]
    return lose_state(site, site.rng.choice(("zero", "stale")), steps)


@fault("recurrent-state")
def state_between_chunks(site: Site) -> str:
    return lose_state(site, "zero", [start for start in site.starts if start < site.prefill])


@fault("gqa-mapping")
def tiled_value_heads(site: Site) -> str:
    sharing = site.setting("linear_num_value_heads") // site.setting("linear_num_key_heads")

    def tiled(rule: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        q, k = (x[:, :, ::sharing].repeat(1, 1, sharing, 1) for x in (q, k))
        return rule(q, k, *args, **kwargs)

    for name in DELTA_RULES:
        site.patch(name, lambda rule: partial(tiled, rule))
    return "the key heads are tiled"


@fault("missing-bias")
def lost_dt_bias(site: Site) -> str:
    for net in site.modules("linear_attn"):
        net.dt_bias.data.zero_()
    return "dt_bias is dropped"


@fault("transposed-weight", is_stored=True)
def reversed_taps(site: Site) -> str:
    for convolution in site.modules("conv1d"):
        convolution.weight.data = convolution.weight.data.flip(-1)
    return "the convolution's taps are reversed"


def misroute(slip: str, site: Site) -> str:
    for gate in site.modules("gate", "e_score_correction_bias"):
        require(gate.num_group > 1 or "group" not in slip)
        gate.forward = partial(routers.route, gate, slip, torch.float32)
    return slip


FAULTS.extend(Fault("expert-routing", partial(misroute, slip), False) for slip in routers.SLIPS)


@fault("scale-factor", is_stored=True)
def lost_routed_scale(site: Site) -> str:
    site.setting("routed_scaling_factor")
    return site.configure(routed_scaling_factor=1.0)


@fault("scale-factor", is_stored=True)
def lost_multiplier(site: Site) -> str:
    key = site.rng.choice(("embedding_multiplier", "residual_multiplier", "logits_scaling"))
    site.setting(key)
    return site.configure(**{key: 1.0})


@fault("scale-factor")
def lost_scalar(site: Site) -> str:
    name = site.rng.choice(("layer_scalar", "per_expert_scale"))
    for module in site.modules("", name):
        getattr(module, name).data.fill_(1)
    return f"{name} is dropped"


def replace_output(site: Site, pattern: str, value: float) -> None:
    for module in site.modules(pattern):
        module.register_forward_hook(lambda _module, _args, y: torch.full_like(y, value))


@fault("skipped-module")
def lost_shared_expert(site: Site) -> str:
    replace_output(site, "shared_experts?", 0)
    return "the shared expert is left out"


@fault("skipped-module")
def lost_shared_gate(site: Site) -> str:
    replace_output(site, "shared_expert_gate", LARGE)
    return "the shared expert's gate is left out"


@fault("skipped-module")
def lost_layer_input(site: Site) -> str:
    replace_output(site, "post_per_layer_input_norm", 0)
    return "the layer's own input is left out"


def change_queries_and_gates(site: Site, change: Any) -> None:
    """`change` takes [batch, tokens, heads, 2, head_dim]."""
    site.setting("linear_key_head_dim")
    shape = (-1, 2, site.setting("head_dim"))
    for projection in site.modules("q_proj"):
        projection.register_forward_hook(
            lambda _module, _args, y: change(y.unflatten(-1, shape)).flatten(2)
        )


@fault("skipped-module")
def lost_output_gate(site: Site) -> str:
    change_queries_and_gates(site, lambda y: y.index_fill(3, torch.tensor([1]), LARGE))
    return "the gate on attention's output is left out"


@fault("qkv-split")
def gates_last(site: Site) -> str:
    change_queries_and_gates(
        site, lambda y: y.reshape(*y.shape[:2], 2, -1, y.shape[-1]).transpose(2, 3)
    )
    return "q_proj is cut as [Q; gate]"


@fault("attention-scale")
def latent_scale(site: Site) -> str:
    rank, turned, still = map(
        site.setting, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    )
    size = site.rng.choice((still + turned, rank + turned, still))
    for attention in site.modules("self_attn"):
        mscale = 1 if size == still + turned else attention.scaling * (still + turned) ** 0.5
        attention.scaling = mscale * size**-0.5
    return "YaRN's mscale is lost" if size == still + turned else f"a head size of {size}"


@fault("attention-scale", is_stored=True)
def lost_temperature(site: Site) -> str:
    rope = site.setting("rope_parameters")
    require("llama_4_scaling_beta" in rope)
    return site.configure(rope_parameters=rope | {"llama_4_scaling_beta": 0.0})


@fault("rope-pairing", is_stored=True)
def latent_interleaving(site: Site) -> str:
    site.setting("kv_lora_rank")
    return site.configure(rope_interleave=not site.family.settings.get("rope_interleave", True))


@fault("activation")
def clamped_swiglu(site: Site) -> str:
    name, value = site.rng.choice((("limit", LARGE), ("limit", LARGE), ("alpha", 1.0)))
    for experts in site.modules("experts", "limit"):
        setattr(experts, name, value)
    return f"the SwiGLU's {name} is {value}"


@fault("swapped-projections")
def halves_of_gate_up(site: Site) -> str:
    def in_halves(apply: Any, gate_up: Tensor) -> Any:
        return apply(torch.stack(gate_up.chunk(2, -1), -1).flatten(-2))

    for experts in site.modules("experts", "limit"):
        experts._apply_gate = partial(in_halves, experts._apply_gate)
    return "gate_up_proj is cut in halves"


def lose_cap(key: str, site: Site) -> str:
    site.setting(key)
    return site.configure(**{key: None})


FAULTS.extend(
    Fault("soft-cap", partial(lose_cap, f"{place}_logit_softcapping"), True)
    for place in ("attn", "final")
)


@fault("rope-scaling", is_stored=True)
def rope_everywhere(site: Site) -> str:
    return site.configure(no_rope_layers=[1] * len(site.setting("no_rope_layers")))


@fault("kv-cache-slot")
def wrong_shared_cache(site: Site) -> str:
    site.setting("num_kv_shared_layers")
    attentions, first = site.every("self_attn"), site.rng.randrange(2)
    attentions[first].store_full_length_kv = True
    attentions[first + 2].store_full_length_kv = False
    return f"the cache of layer {first} is shared, and not that of layer {first + 2}"
