"""Trace a PyTorch model, and check that an engine agrees with a reference."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from bloomery._diff import DiffError, assert_agrees, diff
from bloomery._report import Cause, Finding, Logits, Remark, Report, Stage

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from bloomery._trace import Ids

__all__ = [
    "Cause",
    "DiffError",
    "Finding",
    "Logits",
    "Remark",
    "Report",
    "Stage",
    "assert_agrees",
    "diff",
    "trace",
]


def trace(
    model: Module,
    ids: Ids = None,
    path: str | os.PathLike[str] | None = None,
    decode: int = 0,
    **inputs: Any,
) -> dict[str, Tensor]:
    """Runs `model` once, writes the trace to `path`, and returns its tensors.

    `ids` is one sequence, or what a tokenizer or a processor returns. `inputs` are the model's
    other arguments, and are saved in the trace. A causal language model of transformers gives every
    stage, with rope and the KV cache, and its last `decode` tokens go through that cache one at a
    time. Any other gives each module's output under the module's path. Raises ValueError for what
    cannot be traced.
    """
    # Imported here, as `assert_agrees` needs no PyTorch.
    from bloomery._trace import write

    if path is None:
        raise ValueError("`path` must say where to write the trace")
    return write(model, ids, path, decode, inputs)
