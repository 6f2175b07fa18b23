"""Write fixtures/eval/expected.json: what transformers gives for the texts beside it."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.quantizers.measure import Transformers, load_in_f32

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
SAMPLES, WINDOW = 3, 50


def cut(ids: list[int], bos: int, samples: int | None) -> list[list[int]]:
    """Windows that each start with one BOS: spread evenly, or covering all the ids."""
    room = WINDOW - 1
    starts = list(range(0, len(ids), room))
    if samples:
        starts = [n * (len(ids) - room) // (samples - 1) for n in range(samples)]
    return [[bos, *ids[start + (ids[start] == bos) :][:room]] for start in starts]


def digest(windows: list[list[int]]) -> str:
    return hashlib.sha256(np.array(windows, "<u4").tobytes()).hexdigest()


def record_ids(tokenizer: Any, record: dict[str, Any]) -> list[int]:
    if "text" in record:
        return list(tokenizer.encode(record["text"] + "\n"))
    text = tokenizer.apply_chat_template(record["messages"], tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "llama")
    text = (FIXTURES / "eval/text.txt").read_text(encoding="utf-8")
    lines = (FIXTURES / "eval/records.jsonl").read_text(encoding="utf-8").splitlines()
    ids, bos = tokenizer.encode(text, add_special_tokens=False), tokenizer.bos_token_id
    records = [id for line in lines for id in record_ids(tokenizer, json.loads(line))]
    model, engine = load_in_f32(FIXTURES / "llama"), load_in_f32(FIXTURES / "ct-w4a16-asym")
    projections = {name: m for name, m in model.named_modules() if name.endswith("_proj")}
    whole = Transformers(model, cut(ids, bos, None)).figures(engine)

    peaks: dict[str, float] = {}

    def note(name: str, _: Any, inputs: Any) -> None:
        peaks[name] = max(peaks.get(name, 0.0), float(inputs[0].abs().max()))

    hooks = [m.register_forward_pre_hook(partial(note, name)) for name, m in projections.items()]
    sampled = Transformers(model, cut(ids, bos, SAMPLES))
    for hook in hooks:
        hook.remove()
    costs = {}
    for name, module in projections.items():
        own = module.weight
        module.weight = torch.nn.Parameter(engine.get_submodule(name).weight.data)
        costs[name] = sampled.figures(model)["kl"]
        module.weight = own
    expected = {
        "text_sha256": digest(sampled.windows),
        "records_sha256": digest(cut(records, bos, SAMPLES)),
        "whole": whole,
        "sampled": sampled.figures(engine),
        "input_peaks": peaks,
        "costs": costs,
    }
    (FIXTURES / "eval/expected.json").write_text(json.dumps(expected, indent=1) + "\n")
