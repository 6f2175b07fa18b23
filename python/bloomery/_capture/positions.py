"""Where each token of a pass stands in its sequence."""

from __future__ import annotations

from itertools import accumulate

PADDING = -1
# Fewer could be one step of a batch whose sequences have the same token.
MIN_DUMMY_TOKENS = 16
Rows = list[list[int]]


def is_dummy(ids: Rows) -> bool:
    """Engines measure their memory with long passes of one token."""
    tokens = [token for row in ids for token in row]
    return len(ids[0]) >= MIN_DUMMY_TOKENS and len(set(tokens)) == 1


def positions(ids: Rows, mask: Rows | None, stated: Rows | None, past: int | None) -> Rows | None:
    """`past` is the length of the cache. It counts before the `stated` ones, which may be wrong."""
    count = len(ids[0])
    if stated is not None and (len(stated[0]) != count or len(stated) not in (1, len(ids))):
        stated = None
    is_packed = stated is not None and len(ids) == 1 and 0 in stated[0][1:]
    start = count if past is None else past + count
    if mask is not None and len(mask) == len(ids) and len(mask[0]) >= start:
        end = len(mask[0]) if past is None else start
        if not is_packed or 0 in mask[0][:end]:
            return [of_mask(row[:end])[-count:] for row in mask]
    if stated is not None and (past is None or is_packed or len(ids) > 1):
        return stated * (len(ids) // len(stated))
    return None if past is None else [list(range(past, past + count))] * len(ids)


def of_mask(row: list[int]) -> list[int]:
    totals = accumulate(map(bool, row))
    return [total - 1 if row[at] else PADDING for at, total in enumerate(totals)]


def flat(rows: Rows | None) -> list[int] | None:
    return None if rows is None else [int(value) for row in rows for value in row]
