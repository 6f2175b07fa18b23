"""The faults that any family can have, planted beside and within the new blocks."""

import copy
from typing import Any

import torch
from torch import Tensor

from gauntlet_runs.families.site import Fault, Site, registrar, require
from gauntlet_runs.score import UNKNOWN

FAULTS: list[Fault] = []
fault = registrar(FAULTS)
PROJECTION = r"(proj|proj_[a-z]+|proj_with_mqa|projection)"
NORM = r"norm(_\d)?"
NOISE = 0.2


def one_kind(site: Site, pattern: str) -> tuple[str, list[Any]]:
    """The path of one such module with a weight, and that module in one layer or in all."""
    named = site.engine.model.model.layers.named_modules()
    own = site.every(pattern, "weight")
    path = site.rng.choice(sorted({name.partition(".")[2] for name, m in named if m in own}))
    return path, site.modules(rf"(?<=\d\.){path}", "weight")


@fault("scale-factor", is_stored=True)
def scaled(site: Site) -> str:
    (path, modules), gain = one_kind(site, PROJECTION), site.rng.choice((0.5, 0.8, 1.25, 2.0))
    for module in modules:
        module.weight.data *= gain
    return f"{path} times {gain}"


@fault("swapped-projections", is_stored=True)
def swapped(site: Site) -> str:
    for mlp in site.modules("", "gate_proj"):
        gate, up = mlp.gate_proj.weight, mlp.up_proj.weight
        gate.data, up.data = up.data, gate.data
    return "gate and up are exchanged"


@fault("transposed-weight", is_stored=True)
def transposed(site: Site) -> str:
    path, modules = one_kind(site, PROJECTION)
    for module in modules:
        require(module.in_features == module.out_features)
        module.weight.data = module.weight.data.T.contiguous()
    return f"{path} is transposed"


@fault("wrong-layer-weight")
def other_layer(site: Site) -> str:
    site.is_everywhere = False
    path, [module] = one_kind(site, PROJECTION)
    alike = site.every(rf"(?<=\d\.){path}", "weight")
    others = [m for m in alike if m is not module and m.weight.shape == module.weight.shape]
    require(others)
    module.weight.data = site.rng.choice(others).weight.data.clone()
    return f"{path} is another layer's"


@fault("missing-bias")
def lost_bias(site: Site) -> str:
    for module in site.modules("(proj|router)", "bias"):
        module.bias.data.zero_()
    return "a bias is dropped"


@fault("norm-offset", is_stored=True)
def norm_offset(site: Site) -> str:
    path, modules = one_kind(site, NORM)
    for module in modules:
        module.weight.data += 1
    return f"{path} has 1 added"


@fault("missing-norm")
def lost_norm(site: Site) -> str:
    path, modules = one_kind(site, NORM)
    require(path != "linear_attn.norm")
    for module in modules:
        module.forward = torch.clone
    return f"{path} is left out"


@fault("norm-eps", is_stored=True)
def norm_eps(site: Site) -> str:
    return site.configure(rms_norm_eps=site.rng.choice((0.01, 0.1)))


@fault("rope-theta", is_stored=True)
def rope_theta(site: Site) -> str:
    rope = copy.deepcopy(site.engine.model.config.rope_parameters)
    own = rope if "rope_theta" in rope else rope[site.rng.choice(sorted(rope))]
    own["rope_theta"] *= site.rng.choice((0.1, 20.0))
    return site.configure(rope_parameters=rope)


@fault("position-offset")
def decode_positions(site: Site) -> str:
    offset, site.is_everywhere = site.rng.choice((1, -1, -site.prefill)), True

    def moved(positions: Tensor) -> Tensor:
        return positions + offset * (site.engine.position >= site.prefill)

    def before(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": moved(kwargs["position_ids"])}
        return (args[0], moved(args[1]), *args[2:]), kwargs

    site.engine.model.model.rotary_emb.register_forward_pre_hook(before, with_kwargs=True)
    return f"positions in decode are off by {offset}"


@fault("sliding-window", is_stored=True)
def window(site: Site) -> str:
    return site.configure(
        sliding_window=site.setting("sliding_window") + site.rng.choice((-4, 1, 99))
    )


@fault("attention-scale")
def attention_scale(site: Site) -> str:
    factor = site.rng.choice((0.5, 2**-0.5, 2**0.5))
    for attention in site.modules("self_attn"):
        attention.scaling *= factor
    return f"the scores times {factor:.3}"


@fault("gqa-mapping")
def tiled_kv_heads(site: Site) -> str:
    site.patch("repeat_kv", lambda _: lambda x, count: x.repeat(1, count, 1, 1))
    return "the KV heads are tiled"


@fault("activation")
def activation(site: Site) -> str:
    site.is_everywhere = True
    for module in site.modules("(mlp|experts?)", "act_fn"):
        module.act_fn = torch.nn.ReLU()
    return "relu"


@fault("expert-order", is_stored=True)
def expert_order(site: Site) -> str:
    for experts in site.modules("experts", "gate_up_proj"):
        for weight in experts.parameters():
            weight.data = weight.data[sorted(range(len(weight)), key=str)]
    return "the experts are sorted as text"


@fault("expert-routing", is_stored=True)
def top_k(site: Site) -> str:
    key = "top_k_experts" if "top_k_experts" in site.family.settings else "num_experts_per_tok"
    return site.configure(**{key: site.setting(key) + 1})


@fault(UNKNOWN, is_stored=True)
def noisy(site: Site) -> str:
    path, modules = one_kind(site, PROJECTION)
    generator = torch.Generator().manual_seed(site.rng.getrandbits(32))
    for weight in (module.weight.data for module in modules):
        weight += torch.randn(weight.shape, generator=generator) * NOISE * weight.std()
    return f"noise on {path}"
