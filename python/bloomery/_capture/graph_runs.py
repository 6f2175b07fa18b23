"""Records one run of an exported graph, whose inputs and outputs are named NumPy arrays."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from . import records
from .positions import flat, is_dummy, positions
from .records import LOGITS, Values

PRESENT = re.compile(r"present\.(\d+)\.(?:decoder\.)?(key|value)")
MASK, POSITIONS = "attention_mask", "position_ids"


def record(
    model: object, feed: Mapping[str, Any], outputs: Iterable[tuple[str, Any]], past: int | None
) -> None:
    """`past` is the length of the cache, if the inputs do not show it."""
    integers = {n: x for n, x in feed.items() if x.dtype.kind in "iu" and x.ndim == 2}
    others = [name for name in integers if name not in (MASK, POSITIONS)]
    main = "input_ids" if "input_ids" in others else next(iter(others), None)
    ids = [[]] if main is None else integers[main].tolist()
    if is_dummy(ids):
        return
    mask, stated = (feed[name].tolist() if name in integers else None for name in (MASK, POSITIONS))
    caches = [x.shape[-2] for name, x in feed.items() if "past" in name and x.ndim == 4]
    if past is None and (mask or caches):
        past = len(mask[0]) - len(ids[0]) if mask else caches[0]
    inputs = [name for name in feed if main is None or name == "token_type_ids"]
    with records.writer.lock:
        records.writer.put("begin")
        for name in inputs:
            records.tensor(name, Values.of(feed[name]))
        for name, value in outputs:
            if getattr(getattr(value, "dtype", None), "kind", "") == "f" and value.size:
                keep(name, value, past or 0, len(ids[0]))
        placed = None if main is None else positions(ids, mask, stated, past)
        records.end_pass(
            model=str(id(model)),
            batch=len(ids),
            ids=flat(ids),
            positions=flat(placed),
            inputs=inputs,
        )


def keep(name: str, value: Any, past: int, count: int) -> None:
    cache = PRESENT.fullmatch(name)
    if cache and value.ndim == 4:
        name = records.cache_name(int(cache[1]), cache[2])
        value = value[:, :, past : past + count].transpose(0, 2, 1, 3)
    if records.keeps(name):
        records.tensor(LOGITS if name == "logits" and count else name, Values.of(value))
