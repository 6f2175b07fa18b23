"""Quantize a tiny random model of every causal LM to FP8_DYNAMIC, and load it in transformers.

Exits 1 unless 90% of them load with no missing or unexpected weight, with every weight within
FP8's rounding of the source's, and with logits near the source's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Some default configs name a backbone on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from architecture_runs import configs
from architecture_runs.models import random_pair

TARGET = 0.9
IDS = torch.arange(4, 28)[None]
# E4M3 keeps 4 significant bits, and its smallest step is 2^-9 of a scale that puts a row's largest
# weight at 448. The last factor allows for f32's own rounding.
RELATIVE_ERROR, ERROR_OF_PEAK = 2**-4 * 1.001, 2**-10 / 448 * 1.001
# Rounding a product's weights and inputs moves it by about 4%, so the 20 products of four layers
# move the logits by 18% if none is damped. Unrelated logits differ by 140%.
LOGIT_ERROR = 0.25
# The proof replays both models in PyTorch, which takes too long for all of them.
PROVED = (
    "bert bloom deepseek_v3 falcon gemma4_text gpt_neox gpt_oss jamba mamba2 nemotron_h "
    "rwkv whisper"
)


def one_line(error: object) -> str:
    return " ".join(str(error).split())[:240]


def logits(model: Module) -> Tensor:
    # A few architectures draw random numbers even in eval mode.
    torch.manual_seed(0)
    with torch.no_grad():
        found: Tensor = model(input_ids=IDS, use_cache=False).logits
    return found.float().flatten(0, -2)


def load(folder: Path) -> Module:
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if found[kind]:
            raise ValueError(f"{len(found[kind])} {kind}, such as {min(found[kind])}")
    loaded: Module = model
    return loaded


def save_source(model_type: str, folder: Path) -> Module | None:
    """The model as transformers loads it from `folder`, unless it cannot be built, run or saved."""
    config_class: Any = transformers.CONFIG_MAPPING[model_type]
    try:
        attempts = list(configs.candidates(config_class))
    except Exception:  # transformers refuses a config with errors of any type.
        return None
    for settings in attempts:
        try:
            model: Any = random_pair(config_class(**settings), seed=0)[0]
            model.save_pretrained(folder)
            source = load(folder)
            if logits(source).isfinite().all():
                return source
        except Exception:
            continue
    return None


def check_weights(source: Module, output: Module) -> None:
    """Only Linear modules and experts may change, and only by FP8's rounding."""
    new = dict(output.named_parameters())
    for name, old in source.named_parameters():
        # Llama 4's experts become other modules, and are left to the logits.
        if name not in new or torch.equal(old, new[name]):
            continue
        owner = source.get_submodule(name.rpartition(".")[0])
        is_linear = isinstance(owner, torch.nn.Linear) and name.endswith(".weight")
        is_router = "router" in f"{name} {type(owner).__name__}".lower()
        if is_router or not (is_linear or ".experts." in name):
            raise ValueError(f"{name} changed, in a {type(owner).__name__}")
        limit = RELATIVE_ERROR * old.abs() + ERROR_OF_PEAK * old.abs().amax(-1, keepdim=True)
        if not ((new[name].float() - old).abs() <= limit).all():
            raise ValueError(f"{name} is further from the source than FP8 rounds")


def fp8(values: Tensor) -> Tensor:
    """Rounded to E4M3, with a scale for each row."""
    scale = values.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def round_in_pytorch(source: Module, output: Module) -> None:
    """Rounds the weights of `source` that differ in `output`, and those modules' inputs."""
    new = dict(output.named_parameters())
    for name, weight in source.named_parameters():
        if name in new and not torch.equal(weight, new[name]):
            weight.data = fp8(weight.data)
            owner = source.get_submodule(name.rpartition(".")[0])
            if isinstance(owner, torch.nn.Linear):
                owner.register_forward_pre_hook(lambda _, inputs: fp8(inputs[0]))


def distance(old: Tensor, new: Tensor) -> float:
    # A token that another expert takes differs by more, so the median counts.
    return float(((new - old).norm(dim=-1) / old.norm(dim=-1)).median())


def quantize(bloomery: Path, source: Module, folder: Path, flags: Sequence[str]) -> str:
    """What was measured. Raises an error that says why, if the architecture fails."""
    paths = [str(folder / "source"), str(folder / "fp8")]
    command = [str(bloomery), "convert", *paths, "--quantize", "FP8_DYNAMIC"]
    run = subprocess.run([*command, "--json", *flags], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        failures = json.loads(run.stdout)["proof"]["failures"] if run.returncode == 1 else None
        raise ValueError(failures or run.stderr.rpartition("error: ")[2].partition("hint:")[0])
    record = json.loads(run.stdout)
    if record["proof"] and not record["proof"]["probe"]:
        raise ValueError(f"the proof skipped {record['proof']['skipped']}")
    output = load(folder / "fp8")
    # The first forward pass decodes the weights.
    old, new = logits(source), logits(output)
    check_weights(source, output)
    error = distance(old, new)
    if not error <= LOGIT_ERROR:
        round_in_pytorch(source, output)
        control = distance(old, logits(source))
        raise ValueError(f"the logits differ by {error:.0%}, and {control:.0%} if PyTorch rounds")
    rounded = sum(not module["exact"] for module in record["modules"])
    notes = [", proved"] if record["proof"] else []
    notes += [", stacked experts in floats" for text in record["warnings"] if "stacked" in text]
    return f"{rounded} modules, logits differ by {error:.1%}{''.join(notes)}"


def main(bloomery: Path, folder: Path, only: Sequence[str] | None, by_names: bool = False) -> int:
    if unknown := sorted(set(only or ()) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
        print(f"error: transformers has no causal LM of type {', '.join(unknown)}", file=sys.stderr)
        return 2
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    python = str(folder / "no-python") if by_names else sys.executable
    passed = built = 0
    for model_type in only or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        own = folder / model_type
        shutil.rmtree(own, ignore_errors=True)
        source = save_source(model_type, own / "source")
        if source is None:
            print(f"SKIPPED {model_type}: its float model does not build, run and load", flush=True)
            continue
        built += 1
        flags = [] if model_type in PROVED.split() and not by_names else ["--no-verify"]
        try:
            found = quantize(bloomery, source, own, ["--python", python, *flags])
        except Exception as error:  # transformers fails to load with errors of any type.
            print(f"EXCEPTION {model_type}: {type(error).__name__}: {one_line(error)}", flush=True)
        else:
            passed += 1
            print(f"ok {model_type}: {found}", flush=True)
    print(f"{passed} of {built} architectures quantize and load; the target is {TARGET:.0%}")
    return 0 if built and passed >= TARGET * built else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="architecture_runs.quantize", description=__doc__)
    parser.add_argument("bloomery", type=Path)
    parser.add_argument("folder", type=Path, help="gets a folder for each architecture")
    parser.add_argument("--only", nargs="+", metavar="MODEL_TYPE", help="such as llama mamba")
    parser.add_argument("--by-names", action="store_true", help="give bloomery no Python")
    args = parser.parse_args()
    sys.exit(main(args.bloomery, args.folder, args.only, args.by_names))
