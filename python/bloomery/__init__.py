"""Trace a PyTorch model, and assert that an engine agrees with a reference."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bloomery._diff import DiffError, assert_agrees

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

__all__ = ["DiffError", "assert_agrees", "trace"]


def trace(
    model: Module, ids: Sequence[int] | Tensor, path: str | os.PathLike[str], decode: int = 0
) -> dict[str, Tensor]:
    """Runs one sequence of `ids` through `model`, writes the trace, and returns its tensors.

    A transformers model gives every stage, with rope and the KV cache, and its last `decode`
    tokens go through that cache one at a time. Any other is called as `model(ids[None])`, and gives
    each module's output under the module's path. Raises ValueError for what cannot be traced.
    """
    # Imported here, as `assert_agrees` needs no PyTorch.
    from bloomery._trace import write

    return write(model, ids, path, decode)
