"""Writes each architecture's reference, healthy run and faulty runs."""

import json
import random
import shutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from architecture_runs import configs
from architecture_runs.models import matrices, random_pair, record
from architecture_runs.score import CASE, HEALTHY, REFERENCE, SKIPPED, layer_of

TOKENS = 24
GAIN = 1.25
MAX_TRACE_BYTES = 8 << 20
# Ids below this often stand for padding.
FIRST_ID = 4

Trace = dict[str, Tensor]


def middle_matrices(model: Module, healthy: Trace, rng: random.Random) -> list[str]:
    """The matrices of one layer that ran, and is neither the first nor the last. Shuffled."""
    by_layer: dict[int, list[str]] = {}
    for name in matrices(model):
        layer = layer_of(name)
        if layer is not None:
            prefix = f"{name.partition(f'.{layer}.')[0]}.{layer}."
            if any(f"{stage}.".startswith(prefix) for stage in healthy):
                by_layer.setdefault(layer, []).append(name)
    if len(by_layer) < 3:
        raise ValueError(f"it has {len(by_layer)} numbered layers, so none is in the middle")
    names = by_layer[rng.choice(sorted(by_layer)[1:-1])]
    return rng.sample(names, len(names))


def damaged(weight: Tensor, kind: str, rng: random.Random) -> Tensor:
    if kind == "gain":
        return weight * GAIN
    if kind == "zeroed":
        return torch.zeros_like(weight)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return weight.flatten()[torch.randperm(weight.numel(), generator=generator)].view_as(weight)


def same(a: Trace, b: Trace) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def plant(
    model: Module, ids: Tensor, healthy: Trace, kind: str, rng: random.Random
) -> tuple[str, Trace] | None:
    """Damages the first matrix for which that changes an output: some are never used."""
    for name in middle_matrices(model, healthy, rng):
        weight = model.get_parameter(name)
        original, weight.data = weight.data, damaged(weight.data, kind, rng)
        faulty = record(model, ids)
        weight.data = original
        if not same(faulty, healthy):
            return name, faulty
    return None


def runs_of(config: Any, rng: random.Random) -> tuple[dict[str, Trace], list[dict[str, Any]]]:
    """The traces by file name, and the faults in them."""
    reference, engine = random_pair(config, rng.getrandbits(32))
    ids = torch.tensor([rng.sample(range(FIRST_ID, configs.VOCABULARY), TOKENS)])
    healthy = record(engine, ids)
    traces = {REFERENCE: record(reference, ids), HEALTHY: healthy}
    if (size := sum(tensor.nbytes for tensor in traces[REFERENCE].values())) > MAX_TRACE_BYTES:
        raise ValueError(f"its trace has {size:,} bytes")
    if any(tensor.isnan().any() for trace in traces.values() for tensor in trace.values()):
        raise ValueError("a healthy run gives NaN")
    if not same(record(engine, ids), healthy):
        raise ValueError("two healthy runs differ")
    faults = []
    for kind in ("gain", rng.choice(("zeroed", "shuffled"))):
        if planted := plant(engine, ids, healthy, kind, rng):
            file = f"{kind}.safetensors"
            weight, traces[file] = planted
            faults.append({"file": file, "weight": weight, "layer": layer_of(weight)})
        else:
            print(f"SKIPPED {config.model_type}, {kind}: it changes no output")
    return {file: trace | {"input_ids": ids} for file, trace in traces.items()}, faults


def make_one(model_type: str, seed: int, folder: Path) -> str | None:
    """Gives the reason if the architecture cannot be built or run."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    failure: Exception | None = None
    try:
        attempts = list(configs.candidates(config_class))
    except Exception as error:  # transformers refuses a config with errors of any type.
        attempts, failure = [], error
    for settings in attempts:
        try:
            traces, faults = runs_of(
                config_class(**settings), random.Random(f"{model_type} {seed}")
            )
        except Exception as error:
            failure = error
            continue
        folder.mkdir()
        for file, trace in traces.items():
            save_file(trace, folder / file)
        # Written last, as it marks the folder as whole.
        (folder / CASE).write_text(json.dumps({"seed": seed, "faults": faults}, indent=2) + "\n")
        return None
    return " ".join(f"{type(failure).__name__}: {failure}".split())[:200]


def make(out: Path, seed: int, only: Sequence[str] | None) -> int:
    if unknown := sorted(set(only or ()) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        print(f"error: transformers has no causal LM of type {', '.join(unknown)}", file=sys.stderr)
        return 2
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    model_types = only or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    made = 0
    for model_type in model_types:
        folder = out / model_type
        shutil.rmtree(folder, ignore_errors=True)
        if reason := make_one(model_type, seed, folder):
            print(f"SKIPPED {model_type}: {reason}", flush=True)
            folder.mkdir()
            (folder / SKIPPED).write_text(reason + "\n")
        else:
            made += 1
    print(f"wrote {made} of {len(model_types)} architectures to {out}")
    return 0 if made else 1
