"""Faults that are planted in the small engine, as a server and in its rollouts."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from endpoints.engine import Engine, Faults
from endpoints.own_server import own_server
from endpoints.runner import Runner, said

Rollout = dict[str, list[Any]]
HEALTHY = Faults()
THETA = Faults(rope={"rope_theta": 10_000.0})
# The layout of the replies, the faults, and the findings.
SERVERS = {
    "echoing": ("echoing", HEALTHY, None),
    "generated": ("generated", HEALTHY, None),
    "provider": ("provider", HEALTHY, None),
    "text": ("text_alone", HEALTHY, None),
    "text-penalty": ("text_alone", Faults(repetition_penalty=1.3), None),
    "theta": ("echoing", THETA, "rope-theta: .* is 10000, .* to rounding.*"),
    "theta-provider": ("provider", THETA, "rope-theta: .* is 10000, .*"),
    "theta-text": ("text_alone", THETA, r"rope-theta\??: (?!.*only in decode).*"),
    "scale": (
        "echoing",
        Faults(rope={"rope_type": "linear", "factor": 2.0}),
        "rope-scaling: .* 2 .*",
    ),
    "epsilon": ("echoing", Faults(config={"rms_norm_eps": 0.01}), "norm-eps: .* is 0.01, .*"),
    "attention-scale": ("generated", Faults(attention_scale=0.8), "attention-scale: .* 0.8 .*"),
    "activation": ("generated", Faults(config={"hidden_act": "gelu"}), "activation: .*"),
    "window": ("echoing", Faults(window=128), "sliding-window: .* is 128, .*"),
    "temperature": ("generated", Faults(temperature=0.7), "sampler: .*temperature of 0.7.*"),
    "penalty": ("generated", Faults(repetition_penalty=1.1), "sampler: .*penalty of 1.1.*"),
    "bos": ("generated", Faults(added_bos=1), "token-ids: .*BOS.*"),
    "system": ("generated", Faults(system="You are a helpful assistant."), "token-ids: .*system.*"),
    "hidden-system": ("provider", Faults(system="Speak as a pirate."), r"token-ids\?: .*system.*"),
    "cut": ("generated", Faults(context=128), "truncated-context: .* to 128.*"),
    "decode": ("generated", Faults(offsets={"decode": 3}), "decode; .*only in decode.*"),
    "batch": ("generated", Faults(offsets={"batch": 3}), "concurrent; .*at once"),
    "cached": ("generated", Faults(offsets={"cached": 20}), "cached-prefix; .*sent before"),
}
# These need a trained model, which writes whole words, ends its replies, and takes over 300 tokens.
TRAINED_SERVERS = {
    "hidden-cut": ("generated", Faults(context=128, hides_cut=True), "truncated-context: .*128.*"),
    "stop-token": ("generated", Faults(ignores_stop=True), "stop-token: .*"),
    "long": ("echoing", Faults(offsets={"long": 200}), r"long-context; .*wrong at 30\d.*"),
}
ROLLOUT_PROMPTS = ["Tell a story about a ferry.", "Explain tides.", "How is salt made?", "Why?"]
ROLLOUT_TOKENS = 64


def check_servers(runner: Runner) -> None:
    for name, (layout, faults, expected) in (SERVERS | TRAINED_SERVERS).items():
        if runner.wants(f"servers/{name}"):
            with own_server(runner.model, faults, layout) as url:
                runner.check(f"servers/{name}", expected, url)
    if runner.wants("servers/adapter"):
        tuned = with_adapter(runner.model, runner.folder / "tuned")
        with own_server(runner.model, HEALTHY, "generated") as url:
            base = ("--base", runner.model)
            runner.check("servers/adapter", "low-rank-update: .*", url, *base, model=tuned)


def check_torch(runner: Runner) -> None:
    """The same verdicts, with the model's own code as the reference."""
    for name in ("echoing", "theta", "scale", "epsilon", "attention-scale", "window"):
        if runner.wants(f"torch/{name}"):
            layout, faults, expected = SERVERS[name]
            with own_server(runner.model, faults, layout) as url:
                runner.check(f"torch/{name}", expected, url, "--replay=torch")


def check_formats(runner: Runner) -> None:
    for layout in ("vllm", "sglang"):
        for name, faults, expected in (("", HEALTHY, None), ("-theta", *SERVERS["theta"][1:])):
            with own_server(runner.model, faults, layout) as url:
                runner.check(f"formats/{layout}{name}", expected, url)


def with_adapter(model: Path, folder: Path) -> Path:
    """`model`, with an update of rank 4 in each v_proj."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if "v_proj" in name:
            update = torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])
            weights[name] = (weight + 0.05 * weight.std() * update).to(weight.dtype)
    save_file(weights, folder / "model.safetensors")
    return folder


def rollouts(model: Path, faults: Faults) -> list[Rollout]:
    engine, found = Engine(model, replace(faults, ignores_stop=True)), []
    torch.manual_seed(0)
    for prompt in ROLLOUT_PROMPTS:
        ids = engine.encode({"messages": [{"role": "user", "content": prompt}]})
        output = engine.complete(ids, ROLLOUT_TOKENS, samples=True).output
        logprobs = [each.logprobs[each.id] for each in output]
        found.append(
            {"prompt_ids": ids, "output_ids": [s.id for s in output], "logprobs": logprobs}
        )
    return found


def written(folder: Path, name: str, records: list[Rollout]) -> Path:
    path = folder / f"rollouts-{name}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def shifted(rollout: Rollout) -> Rollout:
    return rollout | {"logprobs": [*rollout["logprobs"][1:], 0.0]}


def retokenized(rollout: Rollout) -> Rollout:
    """As if the engine had sampled one token as two, and their values had been kept."""
    values = rollout["logprobs"]
    return rollout | {"logprobs": [*values[:20], -4.0, -0.1, *values[21:]]}


def check_rollouts(runner: Runner) -> None:
    cases: dict[str, tuple[Faults, Callable[[Rollout], Rollout], str | None]] = {
        "bf16": (HEALTHY, dict, None),
        "f16": (Faults(dtype="float16"), dict, None),
        "shift": (HEALTHY, shifted, "logprob-shift: .*token after it.*"),
        "retokenized": (HEALTHY, retokenized, r"retokenization\?: .*1 more log-prob.*"),
        "temperature": (Faults(temperature=0.7), dict, "sampler: .*temperature of 0.7,.*"),
        "top-p": (Faults(top_p=0.9), dict, "sampler: .*top-p of 0.9;.*"),
        "both": (Faults(temperature=0.7, top_p=0.9), dict, "sampler: .*top-p of 0.9, .* of 0.7;.*"),
        "theta": (THETA, dict, "rope-theta: .* is 10000, .*"),
        "bos": (
            Faults(added_bos=1),
            lambda r: r | {"prompt_ids": r["prompt_ids"][1:]},
            "token-ids.*",
        ),
    }
    for name, (faults, change, expected) in cases.items():
        if runner.wants(f"rollouts/{name}"):
            records = list(map(change, rollouts(runner.model, faults)))
            runner.check(f"rollouts/{name}", expected, written(runner.folder, name, records))


def find_smallest(runner: Runner) -> None:
    """For each kind of evidence from a bf16 engine, the smallest of some faults that is named."""
    ladders: dict[str, tuple[list[float], Callable[[float], Faults]]] = {
        "rope-theta": ([1e4, 3e4, 6e4, 8e4, 9e4, 9.5e4], lambda x: Faults(rope={"rope_theta": x})),
        "attention-scale": ([0.7, 0.9, 0.96, 0.98, 0.99], lambda x: Faults(attention_scale=x)),
        "norm-eps": ([1e-2, 1e-3, 3e-4, 1e-4], lambda x: Faults(config={"rms_norm_eps": x})),
    }

    def is_named(evidence: str, cause: str, faults: Faults) -> bool:
        if evidence == "rollouts":
            report = runner.diff(written(runner.folder, "smallest", rollouts(runner.model, faults)))
        else:
            with own_server(runner.model, faults, evidence) as url:
                report = runner.diff(url)
        return said(report).startswith(cause)

    for evidence in ("echoing", "generated", "text_alone", "rollouts"):
        for cause, (sizes, fault) in ladders.items():
            if not runner.wants(f"smallest/{evidence}/{cause}"):
                continue
            # The sizes before `low` are named, and those from `high` on are not.
            low, high = 0, len(sizes)
            while low < high:
                middle = (low + high) // 2
                found = is_named(evidence, cause, fault(sizes[middle]))
                low, high = (middle + 1, high) if found else (low, middle)
            named, missed = sizes[max(low - 1, 0) : low], sizes[low : low + 1]
            print(f"{evidence}, {cause}: names {named}, misses {missed}", flush=True)
            runner.results.append(low > 0)
