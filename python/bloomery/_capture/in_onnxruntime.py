"""Captures `onnxruntime.InferenceSession`, whose graph is given more outputs than it shows."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from . import graph_runs, onnx_graph, records


def install(ort: Any) -> None:
    import numpy as np

    session = ort.InferenceSession
    create, run, all_outputs = session.__init__, session.run, session.get_outputs

    @functools.wraps(create)
    def created(self: Any, path_or_bytes: Any, sess_options: Any = None, *a: Any, **k: Any) -> None:
        records.fact("producer", f"onnxruntime {ort.__version__}")
        with records.guarded("adding outputs to the graph"):
            source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
            if opened := onnx_graph.opened(source):
                options = sess_options or ort.SessionOptions()
                if isinstance(source, Path):
                    folder = str(source.absolute().parent)
                    options.add_session_config_entry(onnx_graph.WEIGHTS_FOLDER, folder)
                create(self, opened[0], options, *a, **k)
                self._added = set(opened[1])
                return
        create(self, path_or_bytes, sess_options, *a, **k)

    def get_outputs(self: Any) -> list[Any]:
        return [own for own in all_outputs(self) if own.name not in getattr(self, "_added", ())]

    @functools.wraps(run)
    def recorded(self: Any, output_names: Any, input_feed: Any, *a: Any, **k: Any) -> Any:
        wanted = output_names or [own.name for own in get_outputs(self)]
        with records.guarded("reading the graph's tensors"):
            if not records.writer.is_full:
                names = [own.name for own in all_outputs(self)]
                found = dict(zip(names, run(self, names, input_feed, *a, **k), strict=True))
                feed = {name: np.asarray(value) for name, value in input_feed.items()}
                graph_runs.record(self, feed, found.items(), None)
                return [found[name] for name in wanted]
        return run(self, wanted, input_feed, *a, **k)

    session.__init__, session.run, session.get_outputs = created, recorded, get_outputs
