"""Check that transformers and each format's own library read what `bloomery convert` writes.

Prints one line per check, and exits 1 if any fails.
"""

import argparse
import itertools
import re
import shutil
import subprocess
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch

from fixture_makers.llama import WITH_TOKENIZER, shape
from oracle import internlm2, tiny_llama
from oracle.folder import SIDE_FILES, Array, Checkpoint, Json, fresh, read_json, side_files
from oracle.trace_hf import encode
from real_model.traces import PROMPT
from real_model.variants import write_variant

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
GROUP_SIZE = "64"
# Two f32 engines with the same weights differ only in the order of their sums.
FLOAT_LIMIT = 1e-4
# compressed-tensors may round decoded weights to a 16-bit type, and GPTQModel computes in f16.
QUANTIZED_LIMIT = 1e-2
# Between rounding to bf16, and the error of about 1 that experts with the wrong weights give.
LOADED_LIMIT = 0.1


class Failed(Exception):
    """A consumer disagrees with bloomery."""


class Skipped(Exception):
    """The consumer cannot read the input either, so it cannot judge our output."""


@dataclass(frozen=True)
class Bloomery:
    binary: Path
    scratch: Path

    def call(self, *args: str | Path) -> None:
        done = subprocess.run([self.binary, *args], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            said = (done.stdout + done.stderr).strip()
            raise Failed(f"bloomery {args[0]} exited {done.returncode}: {said[-600:]}")

    def convert(self, source: Path, name: str, *options: str) -> Path:
        self.call("convert", source, self.scratch / name, *options)
        return self.scratch / name

    def logits(self, model: Path, ids: list[int]) -> Array:
        trace = self.scratch / "trace.safetensors"
        trace.unlink(missing_ok=True)
        options = ("--ids", ",".join(map(str, ids)), "-n0", "--set=quantize.activations=off")
        self.call("run", model, *options, "--trace", trace)
        return load_file(trace)["lm_head"]


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def close(what: str, found: Array, expected: Array, limit: float) -> str:
    require(found.shape == expected.shape, f"{what}: shape {found.shape}, not {expected.shape}")
    # The worst token, so that one bad row cannot hide among the good ones.
    difference = np.linalg.norm(found.astype(np.float64) - expected, axis=-1)
    error = (difference / np.linalg.norm(expected, axis=-1)).max()
    require(error <= limit, f"{what}: relative error {error:.2e}, limit {limit:.0e}")
    return f"{what} {error:.1e}"


def load_model(folder: Path) -> Any:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    problems = {kind: sorted(keys)[:4] for kind, keys in info.items() if keys}
    require(not problems, f"transformers reports {problems}")
    return model


def load_tokenizer(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def logits(model: Any, ids: list[int]) -> Array:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([ids])).logits[0].float())


def quantization(folder: Path) -> Json:
    return read_json(folder / "config.json").get("quantization_config") or {}


def check_internlm2(
    source: Path, tokenizer_source: Path, ids: list[int], expected: Array, bloomery: Bloomery
) -> str:
    out = bloomery.convert(source, "llama")
    model = load_model(out)
    require(type(model) is transformers.LlamaForCausalLM, f"it loads as {type(model).__name__}")
    converted, original = load_tokenizer(out), load_tokenizer(tokenizer_source)
    for chat in (False, True):
        same = encode(converted, PROMPT, chat) == encode(original, PROMPT, chat)
        require(same, f"the tokenizer gives other ids (chat={chat})")
    theirs = logits(model, ids)
    ours = close("logits vs bloomery", theirs, bloomery.logits(out, ids), FLOAT_LIMIT)
    return f"{ours}, {close('vs the Llama twin', theirs, expected, FLOAT_LIMIT)}"


def check_relaid(model: Path, ids: list[int], bloomery: Bloomery) -> str:
    relaid = internlm2.relay(Checkpoint.read(model))
    source = write_variant(bloomery.scratch / "internlm2", relaid, model)
    return check_internlm2(source, model, ids, logits(load_model(model), ids), bloomery)


def check_quantized(model: Path, scheme: str, ids: list[int], bloomery: Bloomery) -> str:
    out = bloomery.convert(model, "packed", "--quantize", scheme, "--group-size", GROUP_SIZE)
    groups = quantization(out).get("config_groups", {}).values()
    found = {(g["weights"]["num_bits"], g["weights"]["symmetric"]) for g in groups}
    require(found == {(4, scheme == "W4A16")}, f"(bits, symmetric) of its groups: {found}")
    ours = bloomery.logits(out, ids)
    packed = close("logits vs bloomery", logits(load_model(out), ids), ours, QUANTIZED_LIMIT)

    dense = bloomery.convert(out, "dense", "--to", "dense")
    require(not quantization(dense), "--to dense left a quantization_config")
    return f"{packed}, {close('--to dense', logits(load_model(dense), ids), ours, FLOAT_LIMIT)}"


def check_reconverted(source: Path, ids: list[int], bloomery: Bloomery) -> str:
    out = bloomery.convert(source, "again")
    try:
        original = logits(load_model(source), ids)
    except Exception as error:
        raise Skipped(f"transformers cannot run the original: {error}") from error
    require(quantization(out).get("quant_method") == "compressed-tensors", "it is not quantized")
    model = load_model(out)
    # With activations quantized, so a dropped input or KV scale shows.
    kept = close("logits vs the original", logits(model, ids), original, QUANTIZED_LIMIT)
    model.apply(disable_quantization)
    ours = bloomery.logits(out, ids)
    return f"{kept}, {close('weight-only vs bloomery', logits(model, ids), ours, QUANTIZED_LIMIT)}"


def check_dense(source: Path, ids: list[int], bloomery: Bloomery) -> str:
    # Dropping activation scales is a loss, though no weight changes.
    dense = bloomery.convert(source, "dense", "--to", "dense", "--allow-lossy")
    require(not quantization(dense), "--to dense left a quantization_config")
    expected = load_file(f"{source}.expect/trace.safetensors")["lm_head"]
    return close("logits vs expected", logits(load_model(dense), ids), expected, FLOAT_LIMIT)


def check_awq(source: Path, options: tuple[str, ...], bloomery: Bloomery) -> str:
    with warnings.catch_warnings(record=True):  # AutoAWQ prints a farewell on import.
        from awq.utils.packing_utils import dequantize_gemm

    out = bloomery.convert(source, "awq", *options)
    require(quantization(out).get("quant_method") == "awq", "the output is not AWQ")
    settings = transformers.AwqConfig.from_dict(quantization(out))
    packed = Checkpoint.read(out).tensors
    dense = Checkpoint.read(bloomery.convert(out, "dense", "--to", "dense"))
    projections = [name for name in dense.tensors if name.endswith("_proj.weight")]
    expected = 7 * dense.config["num_hidden_layers"]
    require(len(projections) == expected, f"{len(projections)} projections, not {expected}")
    for name in projections:
        qweight, qzeros, scales = (
            packed[name.removesuffix("weight") + part] for part in ("qweight", "qzeros", "scales")
        )
        require(scales.dtype == np.float16, f"{name} has {scales.dtype} scales")
        # Widened, since AutoAWQ otherwise rounds each product to f16.
        parts = (torch.tensor(qweight), torch.tensor(qzeros), torch.tensor(scales).float())
        theirs = dequantize_gemm(*parts, settings.bits, settings.group_size).T.numpy()
        require(np.array_equal(theirs, dense.tensors[name]), f"{name} decodes differently")
    return f"{len(projections)} weights equal --to dense exactly"


def widen(module: Any, _inputs: object) -> None:
    module.float()


def through_transformers(folder: Path) -> Any:
    model = load_model(folder)
    model.apply(disable_quantization)  # bloomery's logits are weight-only.
    for module in model.modules():  # FP4 and FP8 decode to bf16, whatever dtype was asked for.
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_pre_hook(widen)
    return model


def through_gptqmodel(folder: Path) -> Any:
    from gptqmodel import BACKEND, GPTQModel

    if not (folder / "tokenizer.json").exists():  # It loads no model without one.
        for file in side_files(FIXTURES / "llama"):
            shutil.copy(file, folder)
    return GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)


def through_modelopt(folder: Path) -> Any:
    from oracle import model_optimizer

    config, stored = read_json(folder / "config.json"), load_torch(folder / "model.safetensors")
    decoded = model_optimizer.decode(folder)
    names = tiny_llama.empty(config, "f32").state_dict()
    floats = {name: stored[name].float().numpy() for name in names if name not in decoded}
    return tiny_llama.with_weights(config, floats | decoded)


def respell_for_gptqmodel(folder: Path) -> None:
    """GPTQModel 7.7 splits Phi3's `gate_up_proj`, and gives Mixtral's experts Llama's names."""
    checkpoint, tensors = Checkpoint.read(folder), {}
    llama = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    for stored, tensor in checkpoint.tensors.items():
        name = ".".join(llama.get(part, part) for part in stored.split("."))
        if "gate_up" not in name:
            tensors[name] = tensor
            continue
        halves = [tensor, tensor] if name.endswith("g_idx") else np.split(tensor, 2, axis=1)
        tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = halves
    Checkpoint(checkpoint.config, tensors).write(folder)


CONSUMERS = {
    "compressed-tensors": ("transformers", through_transformers),
    "fp8": ("transformers", through_transformers),
    "awq": ("GPTQModel", through_gptqmodel),
    "gptq": ("GPTQModel", through_gptqmodel),
    "modelopt": ("ModelOpt", through_modelopt),
}
SYMMETRIC = "--quantize W4A16 --group-size 32"
ASYMMETRIC = "--quantize W4A16_ASYM --group-size 32"
CALIBRATED = "--calibration TEXT"
CHAIN_IDS = [1, *((37 * n * n + 11 * n + 5) % 64 for n in range(15))]
# Families whose outputs fuse or rename modules. Their float sources are made here.
FAMILIES: dict[str, Json] = {
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
FAMILY_SIZES = (
    shape(64, 4, 2, 16, 96) | WITH_TOKENIZER | {"pad_token_id": 0, "initializer_range": 0.1}
)
# A fixture or a family, then the `--to` of each conversion. The last output goes to its consumer.
CHAINS = (
    ("llama", f"gptq {SYMMETRIC}"),
    ("llama", f"gptq {ASYMMETRIC}"),
    ("llama", f"awq {ASYMMETRIC}"),
    ("llama", f"gptq {SYMMETRIC} --ignore re:.*0.mlp.down_proj"),
    ("llama", f"awq {SYMMETRIC} --ignore re:.*0.mlp.down_proj"),
    ("llama", f"awq {ASYMMETRIC} --method awq {CALIBRATED}"),
    ("llama", f"gptq {SYMMETRIC} --method gptq {CALIBRATED}"),
    ("llama", "gptq --quantize W8A16 --group-size 32"),
    ("llama", "fp8 --quantize FP8_BLOCK --group-size 32"),
    *(
        ("llama", f"{to} --quantize {scheme} --method awq+gptq {CALIBRATED}")
        for to, schemes in {
            "compressed-tensors": ("W8A8", "FP8", "NVFP4", "MXFP4A16"),
            "modelopt": ("FP8", "NVFP4", "NVFP4A16"),
        }.items()
        for scheme in schemes
    ),
    ("gpt2", f"gptq {SYMMETRIC}"),
    ("gpt2", f"awq {ASYMMETRIC}"),
    ("awq-internlm2", "gptq"),
    ("awq-llama", "compressed-tensors"),
    ("ct-w4a16-asym", "awq"),
    ("gptq-v1-sym", "awq"),
    ("gptq-v1-sym", "compressed-tensors"),
    ("gptq-v1-mixed", "gptq"),
    ("gptq-v2-act-order", "compressed-tensors", "gptq"),
    ("gptq-v2-act-order", "awq --allow-lossy"),
    ("ct-odd-bits", "compressed-tensors"),
    ("ct-pickled", "compressed-tensors"),
    ("ct-mxfp4", "compressed-tensors"),
    ("ct-nvfp4", "compressed-tensors"),
    ("ct-nvfp4", "modelopt --allow-lossy"),
    ("ct-fp8-static", "modelopt"),
    ("modelopt-fp8-kv", "compressed-tensors"),
    ("modelopt-nvfp4", "modelopt"),
    ("modelopt-nvfp4", "compressed-tensors --allow-lossy"),
    ("modelopt-int4-awq", "modelopt"),
    ("fp8-ue8m0", "fp8"),
    ("fp8-ue8m0", "compressed-tensors"),
    ("fp8-ue8m0", "compressed-tensors", "fp8"),
    *(
        (family, f"{to} {SYMMETRIC}")
        for family in FAMILIES
        for to in ("compressed-tensors", "gptq", "awq")
    ),
)

EXPERT_FLAGS = (
    *(f"--quantize {name}" for name in ("W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")),
    *(f"--quantize {name} --group-size 32" for name in ("W4A16_ASYM", "W8A16", "FP8_BLOCK")),
    *(f"{SYMMETRIC} --ignore re:.*{name}" for name in ("experts", "experts.0", "o_proj")),
    f"{SYMMETRIC} --targets Linear",
)


def random_model(family: str, folder: Path) -> Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILY_SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model.save_pretrained(folder)
    return folder


def check_experts(family: str, flags: str, bloomery: Bloomery) -> str:
    """`convert` must warn of exactly the experts that transformers does not load."""
    source = random_model(family, bloomery.scratch / "source")
    out = bloomery.convert(source, "out", "--to", "compressed-tensors", *flags.split())
    said = read_json(out / "bloomery.json")["warnings"]
    warned = any("transformers" in text.partition(" will not load")[0] for text in said)
    ours = bloomery.logits(out, CHAIN_IDS)
    try:
        error = close("logits", logits(through_transformers(out), CHAIN_IDS), ours, LOADED_LIMIT)
    except Exception as refusal:
        require(warned, f"convert does not warn, and yet: {refusal}")
        return "convert warns, and it does not load"
    require(not warned, "convert warns, and yet it loads")
    return error


def check_chain(source: str, steps: list[str], bloomery: Bloomery) -> str:
    out, ids = FIXTURES / source, CHAIN_IDS
    if source in FAMILIES:
        out = random_model(source, bloomery.scratch / "source")
    for number, step in enumerate(steps):
        words = [str(FIXTURES / "eval/text.txt") if w == "TEXT" else w for w in step.split()]
        out = bloomery.convert(out, f"step-{number}", "--to", *words)
    method = steps[-1].split()[0]
    require(quantization(out).get("quant_method") == method, f"the output is not {method}")
    ours = bloomery.logits(out, ids)
    what = "logits vs bloomery"
    if quantization(out).get("format") == "nvfp4-pack-quantized":
        rounded = ("--to", "dense", "--dtype", "bf16", "--allow-lossy")
        ours = bloomery.logits(bloomery.convert(out, "rounded", *rounded), ids)
        what += ", with the weights in bf16 as transformers decodes them"
    if "names of its own" in str(read_json(out / "bloomery.json")["warnings"]):
        respell_for_gptqmodel(out)
        require(np.array_equal(bloomery.logits(out, ids), ours), "bloomery misreads its names")
        what = f"convert warns that it does not load as written; once renamed, {what}"
    return close(what, logits(CONSUMERS[method][1](out), ids), ours, QUANTIZED_LIMIT)


def checks(model: Path) -> Iterator[tuple[str, Callable[[Bloomery], str]]]:
    twin = load_file(FIXTURES / "internlm2.expect/trace.safetensors")
    tiny_ids = twin["input_ids"].tolist()
    ids = encode(load_tokenizer(model), PROMPT)
    tiny = (FIXTURES / "internlm2", FIXTURES / "llama", tiny_ids, twin["lm_head"])
    yield "transformers: internlm2 as Llama", partial(check_internlm2, *tiny)
    yield "transformers: the model, relaid and converted", partial(check_relaid, model, ids)
    for scheme in ("W4A16", "W4A16_ASYM"):
        yield (
            f"compressed-tensors: the model as {scheme}",
            partial(check_quantized, model, scheme, ids),
        )
    for name in ("ct-w4a16-asym", "ct-mixed", "ct-fp8-static"):
        yield (
            f"compressed-tensors: {name} converted",
            partial(check_reconverted, FIXTURES / name, tiny_ids),
        )
    for name in ("ct-mixed", "ct-fp8-static", "awq-internlm2"):
        yield f"transformers: {name} --to dense", partial(check_dense, FIXTURES / name, tiny_ids)
    to_awq = ("--quantize", "W4A16_ASYM", "--group-size", GROUP_SIZE, "--to", "awq")
    yield "AutoAWQ: the model --to awq", partial(check_awq, model, to_awq)
    yield "AutoAWQ: awq-internlm2 converted", partial(check_awq, FIXTURES / "awq-internlm2", ())
    for fixture, *steps in CHAINS:
        consumer = CONSUMERS[steps[-1].split()[0]][0]
        name = f"{consumer}: {fixture} --to {', then --to '.join(steps)}"
        yield name, partial(check_chain, fixture, steps)
    for family, flags in itertools.product(("mixtral", "qwen3_moe"), EXPERT_FLAGS):
        yield f"transformers: experts of {family}, {flags}", partial(check_experts, family, flags)


def run(
    parser: argparse.ArgumentParser,
    checks: Callable[[argparse.Namespace, Path], Iterator[tuple[str, Callable[[Bloomery], str]]]],
) -> int:
    parser.add_argument("binary", help="the bloomery program")
    parser.add_argument("model", help="a float Llama model: a folder or hub id")
    parser.add_argument("work", type=Path, help="scratch space; a failed check's files stay there")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the checks that match")
    args = parser.parse_args()
    binary = shutil.which(args.binary)
    if binary is None:
        parser.error(f"{args.binary} is not an executable")
    model = Path(args.model)
    if not model.is_dir():
        wanted = ["config.json", "model*.safetensors*", *SIDE_FILES]
        model = Path(snapshot_download(args.model, allow_patterns=wanted))
    transformers.logging.disable_progress_bar()

    failures = 0
    for number, (name, check) in enumerate(checks(args, model), start=1):
        if not re.search(args.only, name):
            continue
        scratch = fresh(args.work / f"check-{number}")
        try:
            status, detail = "ok", check(Bloomery(Path(binary).absolute(), scratch))
        except Skipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:  # A consumer that raises has refused our files.
            status, detail = "FAILED", f"{error} (files in {scratch})"
            if not isinstance(error, Failed):
                traceback.print_exc()
        print(f"{status:8}{name}: {' '.join(detail.split())}", flush=True)
        if status == "FAILED":
            failures += 1
        else:
            shutil.rmtree(scratch)
    return 1 if failures else 0


def main() -> int:
    return run(argparse.ArgumentParser(description=__doc__), lambda _, model: checks(model))
