"""Faults of serving in what attention reads: lost positions, and chunks that forget."""

from collections.abc import Callable

import torch
from torch import Tensor

from gauntlet_runs.attention import Damage
from gauntlet_runs.calibration import cached_rows
from gauntlet_runs.faults.site import ENGINE, Site, Unsuitable, serving_fault


def draw_range(site: Site) -> tuple[int, slice, str]:
    """The first token that suffers, and the earlier positions that it misreads."""
    rng, prefill = site.rng, site.engine.prefill
    start = rng.choice((prefill, prefill, rng.randint(2 * prefill // 3, len(site.ids) - 2)))
    # Losing everything before `start` is a forgotten chunk, which is another fault.
    room = start - 2
    if rng.random() < 0.6:
        size = rng.choice([block for block in (4, 8, 16) if block <= room])
        first = size * rng.randrange(room // size)
    else:
        size = rng.randint(2, room)
        first = rng.choice((0, rng.randint(0, room - size)))
    who = "decoded tokens" if start == prefill else f"tokens from {start} on"
    return start, slice(first, first + size), f"for {who}, positions {first} to {first + size - 1}"


def replace_rows(site: Site, source: Callable[[slice], list[dict[str, Tensor]]]) -> str:
    start, positions, detail = draw_range(site)
    rows, in_cache = source(positions), site.rng.random() < 0.5
    for n in site.layers:
        site.engine.layers[n].attention.damage = Damage(start, positions, rows[n], in_cache)
    return f"{detail} {'hold' if in_cache else 'are read as'}"


def rows_of(site: Site, ids: list[int], positions: slice) -> list[dict[str, Tensor]]:
    layers = cached_rows(site.engine, ids)
    return [{which: rows[positions] for which, rows in kv.items()} for kv in layers]


@serving_fault("kv-cache-slot", ENGINE)
def zeroed_positions(site: Site) -> str:
    zeros = [dict.fromkeys("kv", torch.zeros(()))] * site.model.depth
    return f"{replace_rows(site, lambda _: zeros)} zeros"


@serving_fault("kv-cache-slot", ENGINE)
def dropped_positions(site: Site) -> str:
    start, lost, detail = draw_range(site)
    for attention in site.attentions():
        attention.sees = lambda q, k: (k <= q) & ((q < start) | (k < lost.start) | (k >= lost.stop))
    return f"{detail} are left out of attention"


@serving_fault("kv-cache-slot", ENGINE)
def stale_positions(site: Site) -> str:
    def block_before(positions: slice) -> list[dict[str, Tensor]]:
        size = positions.stop - positions.start
        if positions.start < size:
            raise Unsuitable
        return rows_of(site, site.ids, slice(positions.start - size, positions.start))

    return f"{replace_rows(site, block_before)} the rows of the block before"


@serving_fault("kv-cache-slot", ENGINE)
def another_sequence(site: Site) -> str:
    vocabulary = site.model.config["vocab_size"]
    other = [site.ids[0], *(site.rng.randrange(3, vocabulary) for _ in site.ids[1:])]
    return f"{replace_rows(site, lambda at: rows_of(site, other, at))} another sequence's rows"


@serving_fault("kv-cache-slot", ENGINE)
def decode_state_stale(site: Site) -> str:
    prefill = site.engine.prefill
    for attention in site.attentions():
        attention.sees = lambda q, k: (k <= q) & ((k < prefill) | (k == q))
    return "decoded tokens see the prompt and themselves, but not each other"


@serving_fault("causal-mask", ENGINE)
def chunk_forgotten(site: Site) -> str:
    start = site.rng.randint(site.engine.prefill // 2, site.engine.prefill - 2)
    for attention in site.attentions():
        attention.sees = lambda q, k: (k <= q) & ((q < start) | (k >= start))
    return f"tokens from {start} on do not see those before"


@serving_fault("causal-mask", ENGINE)
def every_chunk_alone(site: Site) -> str:
    last = site.engine.prefill - 1
    size = site.rng.choice([size for size in (4, 8, 16) if size < last])
    for attention in site.attentions():
        attention.sees = lambda q, k: (k <= q) & (k >= q.clamp(max=last) // size * size)
    return f"no chunk of {size} sees an earlier one, and decoding continues the last"
