"""Runs the real producers of dumps that need only Python: Polygraphy and transformers' debugger."""

import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from polygraphy.json import to_json
from transformers.model_debugging_utils import model_addition_debugger_context


def export_onnx(model: Any, tokens: int, path: Path) -> None:
    """Exports one pass of `tokens` ids, with tensors named after the model's modules."""
    # transformers builds its own mask with an operator that this exporter lacks.
    mask = torch.full((tokens, tokens), -1e4).triu(1)[None, None].to(model.dtype)
    parts = {"model": model.model, "lm_head": model.lm_head}

    def forward(input_ids: Any) -> Any:
        states = model.model(input_ids, attention_mask=mask, use_cache=False).last_hidden_state
        return model.lm_head(states)

    wrapper = torch.nn.ModuleDict(parts).eval()
    wrapper.forward = forward
    example = (torch.zeros(1, tokens, dtype=torch.int64),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            wrapper, example, path, dynamo=False, input_names=["input_ids"], output_names=["logits"]
        )


def polygraphy(
    graph: Path, ids: Sequence[int], out: Path, wanted: Callable[[str], bool] | None = None
) -> None:
    """Runs `graph` on onnxruntime, and saves every tensor or only the `wanted` ones."""
    inputs = graph.with_suffix(".inputs.json")
    inputs.write_text(to_json([{"input_ids": np.array([ids])}]))
    outputs = ["mark", "all"]
    if wanted is not None:
        nodes = (node for node in onnx.load(graph).graph.node if node.op_type != "Constant")
        outputs = [name for node in nodes for name in node.output if wanted(name)]
    program = Path(sys.executable).with_name("polygraphy")
    options = ["--onnxrt", "--load-inputs", str(inputs), "--save-outputs", str(out), "--silent"]
    subprocess.run([program, "run", graph, *options, "--onnx-outputs", *outputs], check=True)


def polygraphy_arrays(path: Path) -> dict[str, str]:
    """The first iteration's arrays, in base64."""
    outputs = json.loads(path.read_text())["lst"][0][1][0]["outputs"]
    return {name: output["values"]["array"] for name, output in outputs.items()}


def debugger(model: Any, ids: Sequence[int], out: Path) -> None:
    """The debugger leaves the model's modules wrapped, so load it afresh for any other run."""
    with model_addition_debugger_context(
        model, debug_path=str(out), use_repr=False, do_prune_layers=False
    ):
        model(torch.tensor([ids]))
