"""Captures OpenVINO's Python API. Its models are given more outputs, after their own."""

from __future__ import annotations

import functools
import os
from typing import Any

from . import graph_runs, records

ADDED = "bloomery:"
# These only move values, or give tensors that grow with the square of the prompt.
DULL = {
    *("Assign", "Broadcast", "Convert", "ConvertLike", "Parameter", "ReadValue", "Reshape"),
    *("Result", "Softmax", "Squeeze", "Transpose", "Unsqueeze"),
}
WEIGHT_BITS = {"u4": 4, "i4": 4, "u8": 8, "i8": 8}


def open_graph(model: Any) -> None:
    live: set[str] = set()
    added = []
    for node in model.get_ordered_ops():
        kind, name = node.get_type_name(), node.get_friendly_name()
        sources = {own.get_node().get_name() for own in node.input_values()}
        is_input = kind == "Parameter" and name not in (graph_runs.MASK, graph_runs.POSITIONS)
        if kind == "ShapeOf" or not (is_input or live & sources):
            continue
        live.add(node.get_name())
        for own in node.outputs():
            readers = {target.get_node().get_type_name() for target in own.get_target_inputs()}
            is_float = own.get_element_type().is_real() and not readers & {"Result", "Assign"}
            if is_float and kind not in DULL and records.keeps(name):
                own.get_tensor().add_names({ADDED + name + f":{own.get_index()}" * own.get_index()})
                added.append(own)
    model.add_outputs(added)
    records.fact("switched_off", "OpenVINO's fusions across the tensors that were read")


def describe(model: Any, compiled: Any) -> None:
    for node in model.get_ops():
        is_matrix = node.get_type_name() == "Constant" and len(node.get_output_shape(0)) > 1
        if is_matrix and (bits := WEIGHT_BITS.get(node.get_element_type().get_type_name())):
            records.fact("assume", f"weights=int{bits}")
            records.fact("assume", "activations=int8")
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    if precision != "f32":
        records.fact("precision", precision)
        records.fact("assume", f"products={precision}")
    if model.get_sinks() and compiled.get_property("KV_CACHE_PRECISION").is_integral():
        records.fact("assume", "cache=int8")


def name_of(port: Any) -> str:
    names = sorted(port.get_names(), key=lambda name: (not name.startswith(ADDED), len(name)))
    return str(names[0]).removeprefix(ADDED) if names else ""


def record(request: Any) -> None:
    with records.guarded("reading the graph's tensors"):
        feed = {name_of(port): request.get_tensor(port).data for port in request.model_inputs}
        outputs = zip(request.model_outputs, request.output_tensors, strict=True)
        # NumPy has no bf16, and would read it as f16.
        read = (
            (name_of(port), own.data)
            for port, own in outputs
            if own.element_type.get_type_name() != "bf16"
        )
        graph_runs.record(type(request), feed, read, None)


def install(ov: Any) -> None:
    compile_model, output = ov.Core.compile_model, ov.CompiledModel.output

    @functools.wraps(compile_model)
    def compiled(core: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        records.fact("producer", f"OpenVINO {ov.__version__.partition('-')[0]}")
        with records.guarded("adding outputs to the graph"):
            own = core.read_model(model) if isinstance(model, (str, os.PathLike)) else model.clone()
            if not records.IS_LIGHT:
                open_graph(own)
            result = compile_model(core, own, *args, **kwargs)
            describe(own, result)
            return result
        return compile_model(core, model, *args, **kwargs)

    def then_record(run: Any) -> Any:
        @functools.wraps(run)
        def recorded(request: Any, *args: Any, **kwargs: Any) -> Any:
            result = run(request, *args, **kwargs)
            record(request)
            return result

        return recorded

    ov.Core.compile_model = compiled
    # With no argument, it refuses a model of several outputs.
    ov.CompiledModel.output = lambda model, *which: output(model, *(which or [0]))
    ov.InferRequest.infer = then_record(ov.InferRequest.infer)
    ov.InferRequest.wait = then_record(ov.InferRequest.wait)
