"""Rope, the KV cache and attention for one layer. The defaults are what is right."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gauntlet_runs.arithmetic import PLAIN, Arithmetic, CacheFormat
from gauntlet_runs.rounding import Rounding
from oracle.folder import Json


def frequencies(rope: Json, width: int) -> tuple[Tensor, float]:
    """Each pair's angle per position, and the length of the rotated pair."""
    theta, kind, factor = rope["rope_theta"], rope["rope_type"], rope.get("factor", 1.0)
    plain = 1.0 / theta ** (torch.arange(0, width, 2).float() / width)
    if kind in ("default", "linear"):
        return plain / factor, 1.0
    context = rope["original_max_position_embeddings"]
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((context * plain / math.tau - low) / (high - low)).clamp(0, 1)
        return torch.lerp(plain / factor, plain, kept), 1.0

    def pair_with(turns: int) -> float:
        return width * math.log(context / (turns * math.tau)) / (2 * math.log(theta))

    first, last = max(math.floor(pair_with(32)), 0), min(math.ceil(pair_with(1)), width - 1)
    slowed = ((torch.arange(width // 2) - first) / max(last - first, 0.001)).clamp(0, 1)
    return torch.lerp(plain, plain / factor, slowed), 1 + 0.1 * math.log(factor)


def passes(tokens: int, prefill: int) -> list[slice]:
    return [slice(0, prefill), *(slice(t, t + 1) for t in range(prefill, tokens))]


@dataclass(frozen=True)
class Damage:
    """Tokens from `start` on read other rows of `k` and `v` at some earlier positions."""

    start: int
    positions: slice
    rows: dict[str, Tensor]
    # Whether the cache itself holds them, or only attention's reads go astray.
    in_cache: bool

    def applied(self, which: str, cache: Tensor) -> Tensor:
        cache = cache.clone()
        cache[self.positions] = self.rows[which]
        return cache


@dataclass
class Attention:
    rounding: Rounding
    prefill: int
    width: int
    rope: Json
    scale: float
    window: int | None
    # The KV head that each query head reads.
    kv_head: Tensor
    adjacent_pairs: bool = False
    rotary_width: int | None = None
    bf16_angles: bool = False
    decode_offset: int = 0
    cap: float | None = None
    # Whether a query's position may see a key's.
    sees: Callable[[Tensor, Tensor], Tensor] = torch.ge
    # For `k` or `v`, the slot that each position is written to, or -1 for none.
    slots: dict[str, list[int]] = field(default_factory=dict)
    arithmetic: Arithmetic = PLAIN
    format: CacheFormat | None = None
    damage: Damage | None = None

    def rotate(self, x: Tensor) -> Tensor:
        r, width = self.rounding, self.rotary_width or self.width
        positions = torch.arange(len(x)).float()
        positions[self.prefill :] += self.decode_offset
        steps, length = frequencies(self.rope, width)
        angles = positions[:, None, None] * steps
        if self.bf16_angles:
            angles = (positions[:, None, None].bfloat16() * steps.bfloat16()).float()
        cos, sin = (r(f(angles) * length, r.rope != "f32") for f in (torch.cos, torch.sin))
        left, right = slice(0, width // 2), slice(width // 2, width)
        if self.adjacent_pairs:
            left, right = slice(0, width, 2), slice(1, width, 2)
        heads = x.reshape(len(x), -1, self.width)
        a, b, out, low = heads[..., left], heads[..., right], heads.clone(), r.rope == "low"
        out[..., left] = r(a * cos, low) - r(b * sin, low)
        out[..., right] = r(b * cos, low) + r(a * sin, low)
        return r(out.flatten(1))

    def cache_after_each_pass(self, which: str, rows: Tensor) -> Iterator[Tensor]:
        if self.format:
            rows = self.rounding(self.format.read_back(which, rows, self.width))
        cache = torch.zeros_like(rows)
        slots = self.slots.get(which, range(len(rows)))
        for step in passes(len(rows), self.prefill):
            for position in range(step.start, step.stop):
                if 0 <= slots[position] < len(rows):
                    cache[slots[position]] = rows[position]
            yield cache

    def read_back(self, which: str, rows: Tensor) -> Tensor:
        *_, cache = self.cache_after_each_pass(which, rows)
        return self.damage.applied(which, cache) if self.damage and self.damage.in_cache else cache

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        caches = self.cache_after_each_pass("k", k), self.cache_after_each_pass("v", v)
        outputs = []
        for step, keys, values in zip(passes(len(q), self.prefill), *caches, strict=True):
            if step.start == 0 and not self.rounding.prefill_reads_cache:
                keys, values = k, v
            keys, values = keys[: step.stop], values[: step.stop]
            out = self.one_pass(q[step], keys, values)
            if (damage := self.damage) and step.stop > damage.start:
                wrong = self.one_pass(
                    q[step], damage.applied("k", keys), damage.applied("v", values)
                )
                spared = max(damage.start - step.start, 0)
                out[spared:] = wrong[spared:]
            outputs.append(out)
        return torch.cat(outputs)

    def one_pass(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        r, style = self.rounding, self.rounding.attention
        product = self.arithmetic.attention_product
        key_at = torch.arange(len(k))
        query_at = key_at[-len(q) :, None]
        q, k, v = (x.reshape(len(x), -1, self.width).transpose(0, 1) for x in (q, k, v))
        k, v = k[self.kv_head], v[self.kv_head]
        if style == "prescaled":
            scores = product(r(q * self.scale), k.mT)
        else:
            scores = r(r(product(q, k.mT), style == "eager") * self.scale, style == "eager")
        if self.cap:
            scores = r(self.cap * torch.tanh(scores / self.cap), style == "eager")
        visible = self.sees(query_at, key_at)
        if self.window:
            visible = visible & (query_at - key_at < self.window)
        scores = scores.masked_fill(~visible, -math.inf)
        if style in ("f32", "eager"):
            out = product(r(scores.softmax(-1), style == "eager"), v)
        else:
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            out = product(r(weights), v) / weights.sum(-1, keepdim=True)
        return r(out.transpose(0, 1).flatten(1))
