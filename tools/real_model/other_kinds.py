"""Diffs trained speech, translation, vision and embedding models, which only PyTorch replays.

    python -m real_model.other_kinds BLOOMERY OUT [NAME...]

Each gets a healthy run in bf16 and in f16, and a faulty one. Exits 1 on a wrong verdict.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import Module

import bloomery

TEXT = "The harbour froze in 1709, and for eleven weeks no ship could leave."
SAMPLE_RATE = 16_000


def speech(name: str) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    sound = np.sin(2 * np.pi * (200 + 150 * time) * time) * np.sin(np.pi * 4 * time) ** 2
    features = processor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return {"input_features": features, "decoder_input_ids": processor.tokenizer(TEXT).input_ids}


def translation(name: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reply = [0, *tokenizer("Der Hafen fror 1709 zu.").input_ids]
    return {**tokenizer(f"translate English to German: {TEXT}"), "decoder_input_ids": reply}


def picture(_name: str) -> dict[str, Any]:
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    colours = [torch.sin(9 * x * y), torch.cos(7 * (x * x + y * y)), (x > y).float() - 0.5]
    return {"pixel_values": torch.stack(colours)[None]}


def sentence(name: str) -> dict[str, Any]:
    return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT))


def drop_bias(model: Module) -> None:
    model.model.decoder.layers[2].encoder_attn.v_proj.bias.data.zero_()


def scale_scores(model: Module) -> None:
    """T5 alone leaves its scores unscaled, and a port scales them out of habit."""
    for block in model.encoder.block:
        block.layer[0].SelfAttention.q.weight.data *= model.config.d_kv**-0.5


def swap_activation(model: Module) -> None:
    for module in model.modules():
        if type(module).__name__ == "GELUActivation":
            module.forward = torch.nn.functional.relu


def widen_epsilon(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-2


@dataclass(frozen=True)
class Case:
    auto_class: str
    inputs: Callable[[str], dict[str, Any]]
    plant: Callable[[Module], None]
    # The end of the first wrong stage's name, and the cause.
    stage: str
    cause: str


CASES = {
    "openai/whisper-tiny": Case(
        "AutoModelForSpeechSeq2Seq",
        speech,
        drop_bias,
        "layers.2.encoder_attn.v_proj",
        "missing-bias",
    ),
    "google-t5/t5-small": Case(
        "AutoModelForSeq2SeqLM",
        translation,
        scale_scores,
        "encoder.block.0.layer.0.SelfAttention.q",
        "scale-factor",
    ),
    "google/vit-base-patch16-224": Case(
        "AutoModelForImageClassification",
        picture,
        swap_activation,
        ".0.mlp.activation_fn",
        "activation",
    ),
    "sentence-transformers/all-MiniLM-L6-v2": Case(
        "AutoModel", sentence, widen_epsilon, "embeddings.LayerNorm", "norm-eps"
    ),
}


def is_right(program: str, name: str, trace: Path, case: Case | None) -> bool:
    command = [program, "diff", name, str(trace), "--python", sys.executable, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        print(f"FAILED {name}, {trace.stem}: {done.stderr.strip()}")
        return False
    report = json.loads(done.stdout)
    found = [(each["stage"], each["cause"] or {}) for each in report["findings"]]
    if case is None:
        right = not found and report["coverage"] == 1
        worst = max(s["error"] / s["limit"] for s in report["stages"] if s["limit"] and s["error"])
        said = f"{report['verdict']}, coverage {report['coverage']:.0%}, {worst:.2f} of a limit"
    else:
        right = len(found) == 1 and found[0][0].endswith(case.stage)
        right = right and found[0][1].get("id") == case.cause and found[0][1]["confirmed"]
        said = report["verdict"]
    said += "".join(f"; {stage}: {cause.get('detail')}" for stage, cause in found)
    print(f"{'ok' if right else 'FAILED':6} {name}, {trace.stem}: {said}", flush=True)
    return right


def main() -> int:
    program, out, *names = sys.argv[1:]
    results = []
    for name in names or CASES:
        case, folder = CASES[name], Path(out, name.partition("/")[2])
        folder.mkdir(parents=True, exist_ok=True)
        for run, dtype in (
            ("bf16", torch.bfloat16),
            ("f16", torch.float16),
            ("faulty", torch.bfloat16),
        ):
            model = getattr(transformers, case.auto_class).from_pretrained(name, dtype=dtype)
            if run == "faulty":
                case.plant(model)
            trace = folder / f"{run}.safetensors"
            bloomery.trace(model, path=trace, **case.inputs(name))
            results.append(is_right(program, name, trace, case if run == "faulty" else None))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
