"""The choices of a pass: experts, a sparse attention's keys, and any other top k.

Where two scores lie within their own error of each other, a correct engine may take either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

TOP_K, SORTS = {aten.topk.default}, {aten.sort.default, aten.sort.stable}
BEST = {aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default}
OPERATIONS = TOP_K | SORTS | BEST
# A score this large is a mask.
MASKED = 1e30


class Swap(NamedTuple):
    """In one row of a choice, `into` takes the place of `out`."""

    choice: str
    row: int
    out: int
    into: int


@dataclass
class Choice:
    # Both are [rows, options] and [rows, chosen].
    scores: Tensor
    indices: Tensor
    # The axes that make up the rows.
    shape: torch.Size

    def token_of(self, row: int, tokens: int) -> int | None:
        if tokens not in self.shape:
            return None
        axis = max(axis for axis, size in enumerate(self.shape) if size == tokens)
        return int(row // self.shape[axis + 1 :].numel() % tokens)

    def near_ties(self, key: str, deviation: Tensor, most: int) -> list[tuple[float, Swap]]:
        """The swaps of scores within `deviation` of each other, with their share of it."""
        chosen = self.scores.gather(1, self.indices)
        if self.indices.shape == self.scores.shape:
            # All are ranked, and any two neighbours may be the last one in and the first one out.
            gaps = chosen.diff(dim=1).abs()
            outs, intos = self.indices[:, :-1], self.indices[:, 1:]
        else:
            left = self.scores.scatter(1, self.indices, torch.inf)
            distances = (left - chosen.median(1, keepdim=True).values).abs()
            rivals = distances.topk(min(most, left.shape[1]), largest=False).indices
            gaps = (chosen[:, :, None] - left.gather(1, rivals)[:, None, :]).abs()
            gaps = gaps.masked_fill(chosen.abs()[:, :, None] > MASKED, torch.inf).flatten(1)
            outs = self.indices.repeat_interleave(rivals.shape[1], dim=1)
            intos = rivals.repeat(1, self.indices.shape[1])
        shares = (gaps / deviation[:, None].clamp_min(1e-30)).nan_to_num(torch.inf)
        shares, places = shares.topk(min(most, shares.shape[1]), largest=False)
        ties = []
        for row, n in (shares <= 1).nonzero().tolist():
            out, into = (int(options[row, places[row, n]]) for options in (outs, intos))
            ties.append((float(shares[row, n]), Swap(key, row, out, into)))
        return ties

    def spread(self, perturbed: Sequence[Choice]) -> Tensor:
        """For each row, the standard deviation of the gap between two of its scores."""
        errors = torch.stack([other.scores - self.scores for other in perturbed])
        errors = errors.nan_to_num(0, 0, 0).masked_fill(self.scores.abs() > MASKED, 0).square()
        # After a softmax the high scores err more than the rest.
        every, chosen = errors.mean((0, 2)), errors.mean(0).gather(1, self.indices).mean(1)
        return (2 * torch.maximum(every, chosen)).sqrt()


class Chooser:
    """Makes a pass's choices, or repeats those of `forced`, and then applies `swaps`."""

    def __init__(
        self, swaps: Iterable[Swap] = (), forced: Mapping[str, Choice] | None = None
    ) -> None:
        self.forced = forced or {}
        self.made: dict[str, Choice] = {}
        self.swaps: dict[str, list[Swap]] = defaultdict(list)
        for swap in swaps:
            self.swaps[swap.choice].append(swap)

    def choose(self, key: str, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """`result` of the operation, with this pass's choice."""
        position = 2 if op in TOP_K else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        scores, indices = args[0], result if isinstance(result, Tensor) else result[1]
        if dim is None or scores.ndim == 0 or scores.numel() == 0:
            return result
        if isinstance(result, Tensor) and len(args) == 1 and scores.ndim > 1:
            return result
        kept = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
        moved = kept.movedim(dim, -1)
        rows = moved.reshape(-1, moved.shape[-1]).cpu()
        if key in self.forced and self.forced[key].indices.shape == rows.shape:
            rows = self.forced[key].indices
        rows = rows.clone()
        for _, row, out, into in self.swaps[key]:
            if row < len(rows) and into < scores.shape[dim] and out in rows[row]:
                had_out, had_into = rows[row] == out, rows[row] == into
                rows[row, had_out], rows[row, had_into] = into, out
        flat = scores.movedim(dim, -1).reshape(len(rows), -1).to("cpu", copy=True)
        if op not in TOP_K or rows.shape != flat.shape:
            self.made[key] = Choice(flat, rows, moved.shape[:-1])
        if key not in self.forced and not self.swaps[key]:
            return result
        kept = rows.to(scores.device).reshape(moved.shape).movedim(-1, dim).clone()
        if isinstance(result, Tensor):
            return kept.reshape(indices.shape).contiguous()
        both = (scores.gather(dim, kept), kept)
        return tuple(part.reshape(indices.shape).contiguous() for part in both)
