"""Makes an ONNX graph's inner tensors outputs."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from . import records

# These only move values, or give tensors that grow with the square of the prompt.
DULL = {"Cast", "Expand", "Identity", "Reshape", "Softmax", "Squeeze", "Transpose", "Unsqueeze"}
# The session setting that finds the weights of a graph which is loaded from elsewhere.
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def opened(source: Path | bytes) -> tuple[bytes, list[str]] | None:
    """Records the graph's quantized weights, and gives it with more outputs, and their names."""
    if importlib.util.find_spec("onnx") is None:
        remedy = f"run `{sys.executable} -m pip install onnx`"
        records.fact("note", f"the graph's inner tensors and weights were not read: {remedy}")
        return None
    import onnx

    from . import onnx_weights

    if isinstance(source, bytes):
        model, folder = onnx.load_from_string(source), Path()
    else:
        model, folder = onnx.load(source, load_external_data=False), source.parent
    with records.guarded("reading the graph's weights"):
        onnx_weights.record(model.graph, folder)
    if records.IS_LIGHT:
        return None
    names = inner_tensors(model.graph)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    records.fact("switched_off", "onnxruntime's fusions across the tensors that were read")
    return model.SerializeToString(), names


def inner_tensors(graph: Any) -> list[str]:
    """Those that depend on the values of the inputs."""
    live = {own.name for own in graph.input} - {own.name for own in graph.initializer}
    live -= {"attention_mask", "position_ids"}
    outputs, names = {own.name for own in graph.output}, []
    for node in graph.node:
        if node.op_type != "Shape" and live.intersection(node.input):
            made = [name for name in node.output if name]
            live.update(made)
            if node.op_type not in DULL:
                names += [name for name in made if name not in outputs and records.keeps(name)]
    return names
