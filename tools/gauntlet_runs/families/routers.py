"""DeepSeek's router, with the ways in which its ports depart from it."""

from typing import Any

import torch
from torch import Tensor

SLIPS = (
    "the bias enters the weights",
    "the bias is lost",
    "the bias is added to the logits",
    "the groups are ignored",
    "a group is ranked by its best expert",
    "a softmax in place of the sigmoid",
)


def route(gate: Any, slip: str, dtype: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits and their scores are in `dtype`."""
    logits = x.view(-1, x.shape[-1]).to(dtype) @ gate.weight.to(dtype).T
    scores = logits.softmax(-1) if slip == SLIPS[5] else logits.sigmoid()
    bias = gate.e_score_correction_bias.float() * (slip != SLIPS[1])
    biased = (logits + bias).sigmoid() if slip == SLIPS[2] else scores + bias
    by_group = biased.view(len(biased), gate.num_group, -1)
    ranks = by_group.topk(1 if slip == SLIPS[4] else 2).values.sum(-1)
    best = ranks.topk(gate.num_group if slip == SLIPS[3] else gate.topk_group).indices
    is_closed = torch.ones_like(ranks, dtype=torch.bool).scatter(1, best, False)
    chosen = (
        by_group.masked_fill(is_closed[..., None], -torch.inf).flatten(1).topk(gate.top_k).indices
    )
    weights = (biased if slip == SLIPS[0] else scores).gather(1, chosen)
    if gate.norm_topk_prob:
        weights = weights / weights.sum(-1, keepdim=True)
    return logits, weights * gate.routed_scaling_factor, chosen
