"""Makes vLLM and SGLang call their modules. Compiled code and CUDA graphs do not."""

from __future__ import annotations

import functools
from typing import Any

from . import records

# By the class of an engine's arguments, the flag to set, and what that switches off.
FLAGS = {
    "EngineArgs": ("enforce_eager", "vLLM's compilation and CUDA graphs"),
    "ServerArgs": ("disable_cuda_graph", "SGLang's CUDA graphs"),
}


def set_at_start(arguments: Any, flag: str, effect: str) -> None:
    # From SGLang 1.0 they are a msgspec struct, which never looks `__post_init__` up again.
    method = "resolve_once" if hasattr(arguments, "resolve_once") else "__post_init__"
    finish = getattr(arguments, method)

    @functools.wraps(finish)
    def eager(self: Any) -> None:
        if not getattr(self, flag):
            records.fact("switched_off", effect)
            setattr(self, flag, True)
        finish(self)

    setattr(arguments, method, eager)


def install(module: Any) -> None:
    for name, (flag, effect) in FLAGS.items():
        if hasattr(module, name) and not records.IS_LIGHT:
            set_at_start(getattr(module, name), flag, effect)
