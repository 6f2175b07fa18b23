"""Runs `bloomery diff MODEL TRACE` on a healthy and on faulty bf16 runs of each architecture."""

import itertools
import json
import random
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import bloomery
from architecture_runs import configs
from architecture_runs.faults import KINDS, Fault
from architecture_runs.make import FIRST_ID, TOKENS, Trace, same
from architecture_runs.models import random_pair, record
from architecture_runs.replay_score import HEALTHY, RESULTS, Result

# A fault is clear if it moves the first tensor that it reaches by this much: three times the limit
# of a plain bf16 stage.
CLEAR_ERROR = 0.03
# Norms start at one and biases at zero, which would hide most faults in them.
VECTOR_STD = 0.1
# The places that are tried for one kind of fault, as some weights and keys have no effect.
ATTEMPTS = 12


def engine_of(model_type: str, rng: random.Random) -> tuple[Module, Tensor, Trace]:
    """A bf16 model, its input and its healthy trace."""
    config_class, failure = transformers.CONFIG_MAPPING[model_type], Exception()
    for settings in configs.candidates(config_class):
        try:
            _, engine = random_pair(config_class(**settings), rng.getrandbits(32))
            for name, weight in engine.named_parameters():
                if weight.ndim == 1 and re.search(r"(weight|bias)$", name):
                    weight.data += torch.randn_like(weight) * VECTOR_STD
            ids = torch.tensor([rng.sample(range(FIRST_ID, configs.VOCABULARY), TOKENS)])
            healthy = record(engine, ids, with_result=True)
            if any(tensor.isnan().any() for tensor in healthy.values()):
                raise ValueError("a healthy run gives NaN")
            if not same(record(engine, ids, with_result=True), healthy):
                raise ValueError("two healthy runs differ")
            return engine, ids, healthy
        except Exception as error:  # transformers refuses a config with errors of any type.
            failure = error
    raise failure


def changes(healthy: Trace, faulty: Trace) -> dict[str, float]:
    """How far each tensor has moved, if it has, in the order of the run."""
    moved = {}
    for name, ours in healthy.items():
        theirs = faulty.get(name)
        if theirs is not None and theirs.shape == ours.shape and not torch.equal(ours, theirs):
            error = (theirs.double() - ours.double()).nan_to_num(0, 0, 0).norm()
            moved[name] = float(error / ours.double().nan_to_num(0, 0, 0).norm().clamp_min(1e-30))
    return moved


def plant(
    kind: str, engine: Module, ids: Tensor, healthy: Trace, rng: random.Random
) -> tuple[Fault, Trace] | None:
    for fault in itertools.islice(KINDS[kind](engine, rng), ATTEMPTS):
        try:
            with fault.planted() as model:
                faulty = record(model, ids, with_result=True)
        except Exception:  # Such a fault is no silent one.
            continue
        if changes(healthy, faulty):
            return fault, faulty
    return None


def judge(report: bloomery.Report, fault: Fault, moved: dict[str, float]) -> dict[str, Any]:
    # Which rows an expert has is up to the engine, so the fault first shows in their sum.
    moved = {n: x for n, x in moved.items() if n not in report.unknown_tensors}
    first = next(iter(moved), "")
    stages = [re.sub(r"#\d+", "", finding.stage) for finding in report.findings]
    causes = [finding.cause for finding in report.findings if finding.cause]

    def names_it(cause: bloomery.Cause) -> bool:
        return cause.id in fault.causes if fault.causes else fault.where in cause.detail

    return {
        "clear": moved.get(first, 1) >= CLEAR_ERROR,
        "placed": stages == [first],
        "named": bool(causes) and names_it(causes[0]),
        "misnamed": any(cause.confirmed and not names_it(cause) for cause in causes),
        "truth": f"{fault.where}, first in {first} ({moved.get(first, 0):.1%})",
    }


def diff(folder: Path, kind: str, trace: Trace, ids: Tensor) -> tuple[bloomery.Report | None, str]:
    file = folder / f"{kind}.safetensors"
    save_file(trace | {"input_ids": ids}, file)
    try:
        report = bloomery.diff(folder / "model", file, "--replay=torch", "--threads=1")
    except bloomery.DiffError as error:
        return None, str(error).partition("\n")[0]
    said = [f"{f.stage}: {f.cause.detail if f.cause else f.evidence}" for f in report.findings]
    return report, f"{len(said)} findings, {' | '.join(said[:2])}" if said else "agrees"


def results_of(model_type: str, seed: int, kinds: Sequence[str], folder: Path) -> Iterator[Result]:
    engine, ids, healthy = engine_of(model_type, random.Random(f"{model_type} {seed}"))
    engine.save_pretrained(folder / "model")
    report, said = diff(folder, HEALTHY, healthy, ids)
    confirmed = report is not None and any(f.cause and f.cause.confirmed for f in report.findings)
    yield Result(model_type, HEALTHY, said, agrees=bool(report), misnamed=confirmed)
    for kind in kinds:
        planted = plant(kind, engine, ids, healthy, random.Random(f"{model_type} {seed} {kind}"))
        if planted is None:
            continue
        fault, faulty = planted
        report, said = diff(folder, kind, faulty, ids)
        judged = {} if report is None else judge(report, fault, changes(healthy, faulty))
        yield Result(model_type, kind, said, agrees=bool(report), **judged)


def replay(out: Path, seed: int, faults: int, only: Sequence[str] | None, share: slice) -> None:
    """Takes `share` of the architectures, and for each the next `faults` kinds in turn."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    every = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    for model_type in (only or every)[share]:
        start = faults * every.index(model_type) + seed
        kinds = [list(KINDS)[(start + n) % len(KINDS)] for n in range(faults)]
        folder = out / model_type
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        runs = results_of(model_type, seed, kinds, folder)
        try:
            first = next(runs)
        except Exception as error:
            print(f"SKIPPED {model_type}: {' '.join(str(error).split())[:200]}", flush=True)
            continue
        results = [first, *runs]
        for miss in filter(None, (result.miss() for result in results)):
            print(miss, flush=True)
        (folder / RESULTS).write_text(json.dumps([asdict(r) for r in results], indent=2) + "\n")
