"""Writes transformers' traces: the references, and the awkward ones of a healthy engine."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

from real_model.healthy.texts import CHAT_PROMPT, prose_ids, tokenizer_of

LONG_TOKENS, LONG_LAYER = 2000, 11


def reference_trace(source: Path, out: Path) -> None:
    from oracle.trace_hf import encode, load, trace
    from real_model.traces import PROMPT

    trace(load(source, "f32"), encode(tokenizer_of(source), PROMPT), out)


def chat_trace(source: Path, out: Path) -> None:
    from oracle.trace_hf import encode, load, trace

    trace(load(source, "f32"), encode(tokenizer_of(source), CHAT_PROMPT, chat=True), out)


def one_token_trace(token: int, dtype: str, source: Path, out: Path) -> None:
    from oracle.trace_hf import load, trace

    trace(load(source, dtype), [token], out)


def long_trace(source: Path, out: Path) -> None:
    """Every layer's output and one layer's inner stages: all of it would take 2 GB."""
    from safetensors.torch import save_file

    from oracle import trace_hf

    def save_some(stages: dict[str, Any], path: Path, metadata: dict[str, str]) -> None:
        inner = f"model.layers.{LONG_LAYER}."
        kept = {k: t for k, t in stages.items() if k.count(".") <= 2 or k.startswith(inner)}
        del kept["lm_head"]
        order = [name for name in json.loads(metadata["order"]) if name in kept]
        save_file(kept, path, metadata | {"order": json.dumps(order)})

    with mock.patch("bloomery._trace.save_file", save_some):
        trace_hf.trace(trace_hf.load(source, "bf16"), prose_ids(source)[:LONG_TOKENS], out)
