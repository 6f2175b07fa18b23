"""Weights that are read only when an operation needs them, so that memory follows one layer."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

aten = torch.ops.aten

# The weights that are kept between passes, unless one layer has more.
LEAST_CACHE_BYTES = 768 << 20

# Gives a stored tensor in f32, or some of its rows.
Reader = Callable[[str, "range | None"], Tensor]


@dataclass(frozen=True, eq=False)
class Source:
    """How one weight is made of stored tensors. transformers may stack, split or transpose them."""

    make: Callable[[Reader], Tensor]
    shape: torch.Size
    dtype: torch.dtype
    stored: tuple[str, ...]
    read: Reader
    is_as_stored: bool = False

    @staticmethod
    def of(name: str, shape: Sequence[int], dtype: torch.dtype, read: Reader) -> Source:
        return Source(lambda read: read(name, None), torch.Size(shape), dtype, (name,), read, True)

    def load(self, rows: range | None = None, read: Reader | None = None) -> Tensor:
        read = read or self.read
        return self.make(read) if rows is None else read(self.stored[0], rows)


class Lazy(Tensor):  # type: ignore[misc]
    """A weight with no values. Outside a replay, an operation on it gives another such weight."""

    source: Source
    # Its path in the model.
    path: str

    @staticmethod
    def __new__(cls: type[Lazy], source: Source, path: str = "", device: Any = "cpu") -> Lazy:
        lazy: Lazy = Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=source.dtype, device=device
        )
        lazy.source, lazy.path = source, path
        return lazy

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self) -> str:
        return f"Lazy({self.path}, {list(self.shape)})"

    def tolist(self) -> Any:
        return self.source.load().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return defer(op, args, kwargs or {})


def defer(op: Any, args: Any, kwargs: Any) -> Any:
    first = args[0]
    if op in (aten.alias.default, aten.detach.default, aten.clone.default):
        return Lazy(first.source, first.path, first.device)
    leaves, tree = tree_flatten((args, kwargs))
    lazies = [leaf for leaf in leaves if isinstance(leaf, Lazy)]
    leaves = [leaf.source if isinstance(leaf, Lazy) else leaf for leaf in leaves]
    in_place = op._schema.is_mutable

    def run(read: Reader, index: int | None = None) -> Any:
        values = [leaf.make(read) if isinstance(leaf, Source) else leaf for leaf in leaves]
        if in_place and isinstance(first, Lazy):
            values[0] = values[0].clone()
        args, kwargs = tree_unflatten(values, tree)
        return op(*args, **kwargs) if index is None else op(*args, **kwargs)[index]

    read = lazies[0].source.read
    gives_tensors = all("Tensor" in str(value.type) for value in op._schema.returns)
    if not gives_tensors or (in_place and not isinstance(first, Lazy)):
        return run(read)
    stored = tuple(dict.fromkeys(name for lazy in lazies for name in lazy.source.stored))
    if in_place:
        first.source = Source(run, first.shape, first.dtype, stored, read)
        return first

    def meta(x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    def lazy(like: Tensor, index: int | None = None) -> Lazy:
        return Lazy(Source(partial(run, index=index), like.shape, like.dtype, stored, read))

    shaped = op(*tree_map_only(Tensor, meta, args), **tree_map_only(Tensor, meta, kwargs))
    if isinstance(shaped, Tensor):
        return lazy(shaped)
    return [lazy(part, index) for index, part in enumerate(shaped)]


class Cache:
    """The weights that were used last."""

    def __init__(self) -> None:
        self.capacity, self.size = LEAST_CACHE_BYTES, 0
        self.values: OrderedDict[tuple[Source, range | None], Tensor] = OrderedDict()

    def get(self, source: Source, device: Any, rows: range | None = None) -> Tensor:
        key = (source, rows)
        if key not in self.values:
            wanted = 4 * source.shape.numel() * len(rows or [0]) // (source.shape[0] if rows else 1)
            while self.values and self.size + wanted > self.capacity:
                self.size -= self.values.popitem(last=False)[1].nbytes
            self.values[key] = source.load(rows).to(device).contiguous()
            self.size += self.values[key].nbytes
        self.values.move_to_end(key)
        return self.values[key]
