"""Keeps activations in memory up to a limit, and beyond it in a temporary file."""

from __future__ import annotations

import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

from .wire import memory_of

MAX_BYTES_IN_MEMORY = 256 << 20


class Spill:
    bytes_in_memory = 0

    def __init__(self) -> None:
        self.held: dict[str, Tensor] = {}
        self.written: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        self.file: IO[bytes] | None = None
        weakref.finalize(self, release, self.held)

    def __contains__(self, key: str) -> bool:
        return key in self.held or key in self.written

    def __setitem__(self, key: str, value: Tensor) -> None:
        value = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if Spill.bytes_in_memory + value.nbytes <= MAX_BYTES_IN_MEMORY:
            self.held[key] = value
            Spill.bytes_in_memory += value.nbytes
            return
        if self.file is None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.file.close)
        self.written[key] = (self.file.seek(0, 2), value.shape, value.dtype)
        self.file.write(memory_of(value))

    def __getitem__(self, key: str) -> Tensor:
        if key in self.held or self.file is None:
            return self.held[key]
        offset, shape, dtype = self.written[key]
        value = torch.empty(shape, dtype=dtype)
        self.file.seek(offset)
        self.file.readinto(memory_of(value))  # type: ignore[attr-defined]
        return value


def release(held: dict[str, Tensor]) -> None:
    Spill.bytes_in_memory -= sum(value.nbytes for value in held.values())
