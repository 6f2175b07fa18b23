"""The `sitecustomize` of a captured command. It hooks each library once that has been imported."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

PACKAGE = "bloomery_capture"
# A module of the command's, and the one of ours that hooks it.
HOOKS = {
    "torch": "in_torch",
    "mlx.nn": "in_mlx",
    "onnxruntime": "in_onnxruntime",
    "onnxruntime_genai": "in_genai",
    "openvino": "in_openvino",
    "vllm.engine.arg_utils": "in_servers",
    "sglang.srt.server_args": "in_servers",
}


class Watcher:
    def __init__(self) -> None:
        self.searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in HOOKS or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = Loader(spec.loader.name, spec.loader.path)
        return spec


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        with importlib.import_module(f"{PACKAGE}.records").guarded(f"hooking {self.name}"):
            importlib.import_module(f"{PACKAGE}.{HOOKS[self.name]}").install(module)


def run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != __file__.rpartition("/")[0]]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # The command may change its path before it imports a library.
    importlib.import_module(PACKAGE)
    sys.meta_path.insert(0, Watcher())
    run_hidden_sitecustomize()
