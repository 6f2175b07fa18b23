"""Faults of serving in how a router's logits become the weights of its experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from gauntlet_runs.faults.site import ENGINE, Site, serving_fault


def score_with(site: Site, scoring: Callable[[Tensor], Tensor]) -> None:
    for n in site.layers:
        site.engine.layers[n].scoring = scoring


@serving_fault("expert-routing", ENGINE, needs="experts")
def sigmoid_scores(site: Site) -> str:
    score_with(site, torch.sigmoid)
    return "experts are scored by sigmoid, not softmax"


@serving_fault("expert-routing", ENGINE, needs="experts")
def raw_scores(site: Site) -> str:
    score_with(site, torch.clone)
    return "experts are scored by their logits, with no softmax"
