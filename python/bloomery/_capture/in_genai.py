"""Captures onnxruntime-genai, which runs its session in C++ and hands out each output by name."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from . import graph_runs, onnx_graph, records


def load(create: Any, config: Any, folder: Path) -> list[str]:
    """Calls `create` on a graph with more outputs, and gives the names of all that are read."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    layers, halves = range(decoder["num_hidden_layers"]), ("key", "value")
    names = [f"present.{layer}.{half}" for layer in layers for half in halves] + ["logits"]
    with records.guarded("adding outputs to the graph"):
        if opened := onnx_graph.opened(folder / decoder["filename"]):
            graph = Path(tempfile.mkdtemp(dir=records.FOLDER), "model.onnx")
            graph.write_bytes(opened[0])
            # Both paths start at the config's folder.
            options = {onnx_graph.WEIGHTS_FOLDER: str(Path(decoder["filename"]).parent)}
            file = os.path.relpath(graph, folder.resolve())
            change(config, filename=file, session_options=options)
            create(config)
            return opened[1] + names
    change(config, filename=decoder["filename"])
    create(config)
    return names


def change(config: Any, **decoder: Any) -> None:
    config.overlay(json.dumps({"model": {"decoder": decoder}}))


def install(og: Any) -> None:
    import numpy as np

    class Config(og.Config):  # type: ignore[misc]
        def __init__(self, path: str) -> None:
            super().__init__(path)
            self.folder = Path(path)

    class Model(og.Model):  # type: ignore[misc]
        def __init__(self, source: Any) -> None:
            records.fact("producer", f"onnxruntime-genai {og.__version__}")
            config = source if isinstance(source, Config) else Config(source)
            self.outputs = load(super().__init__, config, config.folder)

    class Generator(og.Generator):  # type: ignore[misc]
        def __init__(self, model: Model, *args: Any) -> None:
            super().__init__(model, *args)
            # The tokens that have run, and whether a sampled one is waiting to.
            self.model, self.past, self.has_sampled = model, 0, False

        def append_tokens(self, tokens: Any) -> None:
            self.run_sampled()
            super().append_tokens(tokens)
            self.record(tokens.as_numpy() if hasattr(tokens, "as_numpy") else tokens)

        def generate_next_token(self) -> None:
            self.run_sampled()
            super().generate_next_token()
            self.has_sampled = True

        def rewind_to(self, length: int) -> None:
            super().rewind_to(length)
            self.past, self.has_sampled = length, False

        def run_sampled(self) -> None:
            """Sampling changes the logits in place, so they are read before it."""
            if self.has_sampled and not self.is_done():
                tokens = np.array(self.get_next_tokens())
                self.get_logits()
                self.record(tokens[:, None])
            self.has_sampled = False

        def record(self, tokens: Any) -> None:
            with records.guarded("reading the graph's tensors"):
                ids = np.atleast_2d(np.asarray(tokens, np.int64))
                if len(ids) > 1:
                    raise ValueError("onnxruntime-genai is captured with one sequence at a time")
                outputs = ((name, self.output(name)) for name in self.model.outputs)
                graph_runs.record(self.model, {"input_ids": ids}, outputs, self.past)
                self.past += ids.shape[1]

        def output(self, name: str) -> Any:
            try:
                return self.get_output(name)
            except RuntimeError:  # A layer may have no cache, and NumPy lacks some types.
                return None

    og.Config, og.Model, og.Generator = Config, Model, Generator
