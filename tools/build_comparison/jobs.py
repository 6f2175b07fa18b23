"""The commands to compare. A refusal is a result too, so none is left out for being unsupported."""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from build_comparison import inputs
from build_comparison.runner import Job
from gauntlet_runs import score

IDS = "--ids=5,9,2,7,1,8,30,41,3,12"
RUN_OPTIONS = {
    "default": [],
    "reference": ["--device=reference"],
    "unfused": ["--set=fuse.qkv=off", "--set=fuse.gate_up=off"],
    "one-epilogue": ["--set=fuse.epilogues=1"],
    "two-epilogues": ["--set=fuse.epilogues=2", "--dtype=f16"],
    "bf16": ["--dtype=bf16"],
    "quantized-activations": ["--set=quantize.activations=on"],
    "int8": ["--set=quantize.activations=int8"],
}
FORMATS = ["dense", "awq", "gptq", "compressed-tensors", "modelopt", "fp8"]
GROUPED_SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "FP8_BLOCK"]
OTHER_SCHEMES = ["W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"]
GGUF_SCHEMES = ["Q4_0", "Q5_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
METHODS = ["awq", "gptq", "awq+gptq"]
WINDOWS = ["--samples=3", "--window=24"]
# The model of each dump that is not of `llama`.
DUMP_MODELS = {
    "edgellm-fp8.safetensors": "ct-fp8-static",
    "polygraphy-bias.json": "llama-bias-linear",
    "gemma3-q8_0-cache.session": "dumps/gemma3-wide",
}

Command = list[str | Path]


def job(name: str, commands: list[Command]) -> Job:
    return Job(name, [[str(word) for word in words] for words in commands])


def runs_and_diffs(model: Path, expect: Path) -> Iterator[Command]:
    yield ["inspect", model]
    for name, options in RUN_OPTIONS.items():
        yield ["run", model, IDS, "-n3", f"--trace={name}.trace", *options]
    yield ["inspect", "default.trace"]
    for trace in sorted(expect.glob("*trace*.safetensors")):
        yield ["diff", trace, model]
    yield ["diff", model, model, IDS, "--dtype=bf16", "--set=fuse.epilogues=2"]
    yield ["diff", model, "two-epilogues.trace"]
    yield ["diff", "reference.trace", "bf16.trace"]
    yield ["diff", "reference.trace", "unfused.trace", "--model", model]
    if (picture := expect / "picture.png").exists():
        yield ["run", model, "--chat", "--prompt=The tea?", "--image", picture, "--trace=image"]


def diffs_of_damage(model: Path) -> Iterator[Command]:
    if inputs.has_safetensors(model):
        yield ["inspect", inputs.MISNAMED]
    yield ["run", model, IDS, "-n0", "--trace=right.trace"]
    for wrong in inputs.faults_of(model):
        yield ["run", wrong, IDS, "-n0", "--dtype=f16", f"--trace={wrong}.trace"]
        yield ["diff", model, wrong, IDS]
        yield ["diff", "right.trace", wrong]
        yield ["diff", model, f"{wrong}.trace"]
        yield ["diff", "right.trace", f"{wrong}.trace"]


def conversions(model: Path, expect: Path) -> Iterator[Command]:
    yield ["convert", model, "same", "--reference", expect / "trace.safetensors"]
    yield ["inspect", "same"]
    yield ["convert", model, "plan", "--dry-run", "--to=dense", "--dtype=f16"]
    for name in FORMATS:
        yield ["convert", model, name, f"--to={name}", "--allow-lossy", "--no-verify"]
    yield ["convert", model, "out.gguf", "--allow-lossy"]
    yield ["inspect", "out.gguf"]
    yield ["run", "out.gguf", IDS, "-n3", "--trace=gguf.trace"]
    yield ["convert", "out.gguf", "from-gguf", "--to=dense", "--allow-lossy", "--no-verify"]
    if "vision_config" in config_of(model):
        yield ["convert", model, "text-only", "--text-only"]


def quantizations(model: Path) -> Iterator[Command]:
    def quantize(scheme: str, out: str, *options: str | Path) -> Command:
        group = [group_size(model)] if scheme in GROUPED_SCHEMES else []
        return ["convert", model, out, f"--quantize={scheme}", *group, *options]

    yield quantize("W4A16_ASYM", "proved", "--targets=Module")
    yield quantize("Q8_0", "proved.gguf", "--allow-lossy")
    for scheme in GROUPED_SCHEMES + OTHER_SCHEMES:
        yield quantize(scheme, scheme, "--no-verify")
    for scheme in GGUF_SCHEMES:
        yield quantize(scheme, f"{scheme}.gguf", "--no-verify", "--allow-lossy")


def uses_of_text(model: str, text: Path, group: str) -> Iterator[Command]:
    def calibrate(scheme: str, method: str, out: str, *options: str) -> Command:
        settings = [f"--quantize={scheme}", f"--method={method}", *WINDOWS, *options]
        return ["convert", model, out, "--calibration", text, *settings]

    yield ["run", model, "--chat", "--prompt=The café serves tea", "-n4"]
    for method in METHODS:
        yield calibrate("W4A16_ASYM", method, f"by-{method}", group)
    yield calibrate("FP8", "rtn", "static-fp8", "--no-verify")
    yield calibrate("NVFP4", "gptq", "static-fp4", "--no-verify")
    yield calibrate("Q4_0", "gptq", "by-gptq.gguf", "--no-verify", "--allow-lossy")
    yield ["eval", model, "by-gptq", "--text", text, *WINDOWS, "--sensitivity"]


def config_of(model: Path) -> score.Json:
    return dict(json.loads((model / "config.json").read_bytes()))


def group_size(model: Path) -> str:
    """The largest group up to 32 that divides the tiny model's widths."""
    config = config_of(model)
    config = config.get("text_config") or config.get("llm_config") or config
    keys = ("hidden_size", "intermediate_size", "moe_intermediate_size")
    return f"--group-size={math.gcd(32, *(config.get(key) or 0 for key in keys))}"


def of_checkpoints(folder: Path, text: Path) -> Iterator[Job]:
    """A job for each `NAME` that has a `NAME.expect` beside it."""
    expectations = sorted(folder.glob("*.expect"))
    if not expectations:
        raise ValueError(f"{folder} holds no NAME.expect")
    for expect in expectations:
        model = expect.with_suffix("")
        commands = [*runs_and_diffs(model, expect), *diffs_of_damage(model)]
        commands += conversions(model, expect)
        if "quantization_config" not in config_of(model):
            commands += quantizations(model)
            commands += uses_of_text(inputs.WITH_TOKENIZER, text, group_size(model))
        words = job(model.name, commands).commands
        name = f"{folder.name}/{model.name}"
        yield Job(name, words, partial(inputs.write, model), skip_unknown_family=True)


def of_dumps(fixtures: Path) -> Iterator[Job]:
    dumps, trace = fixtures / "dumps", fixtures / "llama.expect/trace.safetensors"
    not_dumps = ("README.md", "gemma3-wide", "llama-cpp")
    for dump in sorted([*dumps.iterdir(), *(dumps / "llama-cpp").iterdir()]):
        if dump.name in not_dumps:
            continue
        model = fixtures / DUMP_MODELS.get(dump.name, "llama")
        commands: list[Command] = [
            ["inspect", dump],
            ["diff", model, dump],
            ["diff", trace, dump, "--model", model],
            ["diff", fixtures / "awq-llama-clamped", dump],
        ]
        if dump.name == "own-names.npz":
            commands.append(["diff", model, dump, f"--map={inputs.NAME_MAP}"])
        words = job(dump.name, commands).commands
        yield Job(f"fixtures/dumps/{dump.name}", words, inputs.write_name_map)


def of_other_fixtures(fixtures: Path) -> Iterator[Job]:
    yield from of_dumps(fixtures)
    yield from of_saved_cases(fixtures / "gauntlet", "fixtures/gauntlet")
    llama, trace = fixtures / "llama", fixtures / "llama.expect/trace.safetensors"
    k_quants = fixtures / "gguf/llama-Q4_K_M-00001-of-00002.gguf"
    stored = sorted([*fixtures.glob("stored/*/engine"), *fixtures.glob("stored/*/engine.gguf")])
    commands: list[Command] = [
        ["check", fixtures / "cases"],
        ["inspect", k_quants],
        ["diff", fixtures / "gguf/llama-Q4_K_M.trace.safetensors", k_quants],
        ["convert", fixtures / "sentencepiece/internlm2", "sentencepiece"],
        ["diff", trace, fixtures / "awq-llama-clamped"],
        ["diff", llama, fixtures / "llama.expect/trace-hooks.safetensors"],
        ["eval", llama, fixtures / "ct-mixed", "--text", fixtures / "eval/records.jsonl", *WINDOWS],
    ]
    for engine in stored:
        commands += [["inspect", engine], ["diff", trace, engine]]
    yield job("fixtures/others", commands)


def of_saved_cases(folder: Path, name: str) -> Iterator[Job]:
    def diff(case: score.Json) -> list[list[str]]:
        return [score.command(Path(), folder, case)[1:]]

    cases = score.read_cases(folder)
    for case in cases:
        yield Job(f"{name}/{score.name_of(case)}", diff(case), truth=case)
    if (manifest := folder / score.MANIFEST).exists():
        yield Job(f"{name}/four-defects", diff(json.loads(manifest.read_bytes())["four_defects"]))
    if not cases:
        for reference, engine in table_rows(folder):
            label = f"{reference.name}-{engine.name}"
            yield job(f"{name}/{label}", [["diff", reference, engine]])


def table_rows(folder: Path) -> list[tuple[Path, Path]]:
    """Reads rows such as | `model` | `traces/a`, `b` |, where `b` lies beside `a`."""
    readme = (folder / "README.md").read_text(encoding="utf-8")
    rows = []
    for reference, cell in re.findall(r"^\| `([^`]+)` \| (`[^|]+`) \|", readme, re.MULTILINE):
        first, *others = re.findall(r"`([^`]+)`", cell)
        engines = [folder / first, *((folder / first).with_name(other) for other in others)]
        rows += [(folder / reference, engine) for engine in engines]
    if not rows:
        raise ValueError(f"{folder} holds no gauntlet cases, and its README.md has no table")
    return rows
