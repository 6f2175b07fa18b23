"""Captures MLX programs. Its modules take no hooks, so each class's `__call__` is wrapped."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from . import records
from .calls import Pass, Recorder
from .records import Values

PLAIN_CACHES = ("KVCache", "RotatingKVCache")


class MlxRecorder(Recorder):
    def kind(self, value: Any) -> str | None:
        return str(value.dtype).rpartition(".")[2] if isinstance(value, mx.array) else None

    def values(self, array: Any) -> Values:
        data = bytes(memoryview(mx.contiguous(array).reshape(-1).view(mx.uint8)))
        return Values(str(self.kind(array)), array.shape, data)

    def modules(self, root: Any) -> Iterable[tuple[str, Any]]:
        return list(root.named_modules())

    def describe(self, root: Any, arguments: dict[str, Any], current: Pass) -> None:
        records.fact("producer", f"MLX {mx.__version__}")
        for _, module in root.named_modules():
            if "scales" in module and hasattr(module, "bits"):
                kind = "int" if getattr(module, "mode", "affine") == "affine" else "fp"
                records.fact("assume", f"weights={kind}{module.bits}")
        caches = arguments.get("cache")
        for bits in {cache.bits for cache in caches or [] if hasattr(cache, "bits")}:
            records.fact("assume", f"cache=int{8 if bits >= 8 else 4}")
        # A batch has an offset for each row, which is negative while the row is padding.
        offsets = [cache.offset for cache in caches or [] if hasattr(cache, "offset")]
        if offsets and current.positions is None:
            starts = mx.broadcast_to(mx.array(offsets[0]), (len(current.ids),)).tolist()
            current.positions = [list(range(at, at + len(current.ids[0]))) for at in starts]

    def finish(self, arguments: dict[str, Any], output: Any, current: Pass) -> dict[str, int]:
        count = len(current.ids[0])
        for index, cache in enumerate(arguments.get("cache") or []):
            is_plain = type(cache).__name__ in PLAIN_CACHES and cache.keys is not None
            # A cache that has begun to rotate no longer has its rows in order.
            if is_plain and cache.offset <= getattr(cache, "max_size", cache.offset):
                for half in ("keys", "values"):
                    rows = getattr(cache, half)[:, :, cache.offset - count : cache.offset]
                    if records.keeps(name := records.cache_name(index, half)):
                        records.tensor(name, self.values(rows.transpose(0, 2, 1, 3)))
        return {}


def install(nn: Any) -> None:
    recorder = MlxRecorder()

    def wrap(cls: Any) -> None:
        call = vars(cls).get("__call__")
        if call is None:
            return

        @functools.wraps(call)
        def recorded(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # `super().__call__` is part of the same call.
            if type(module).__call__ is not recorded:
                return call(module, *args, **kwargs)
            recorder.enter(module, call.__get__(module), args, kwargs)
            output = None
            try:
                output = call(module, *args, **kwargs)
                return output
            finally:
                recorder.leave(module, args, output)

        cls.__call__ = recorded

    classes = nn.Module.__subclasses__()
    for cls in classes:
        classes += [inner for inner in cls.__subclasses__() if inner not in classes]
        wrap(cls)
    nn.Module.__init_subclass__ = classmethod(lambda cls, **_: wrap(cls))
