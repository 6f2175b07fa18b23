"""Writes this process's records, in the format of `capture/records.rs`."""

from __future__ import annotations

import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

FOLDER = os.environ.get("BLOOMERY_CAPTURE", "")
IS_LIGHT = "BLOOMERY_CAPTURE_LIGHT" in os.environ
WANTS_WEIGHTS = "BLOOMERY_CAPTURE_WEIGHTS" in os.environ
LAYERS = os.environ.get("BLOOMERY_CAPTURE_LAYERS")
MAX_BYTES = int(os.environ.get("BLOOMERY_CAPTURE_BYTES", 0))
LOGITS = "lm_head"
# Under their names in safetensors.
DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "uint8": "U8",
}


class Values(NamedTuple):
    # As NumPy and PyTorch call it.
    dtype: str
    shape: Sequence[int]
    data: bytes

    @staticmethod
    def of(array: Any) -> Values:
        return Values(array.dtype.name, array.shape, array.tobytes())


class Writer:
    def __init__(self, suffix: str) -> None:
        self.suffix, self.path = suffix, ""
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.file: BinaryIO | None = None
        # One thread's pass is written at a time.
        self.lock = threading.RLock()
        self.facts: set[tuple[str, str]] = set()
        self.written = 0

    @property
    def is_full(self) -> bool:
        return self.written > MAX_BYTES

    def put(self, record: object, data: bytes = b"") -> None:
        with self.lock:
            if self.file is None:
                handle, self.path = tempfile.mkstemp(self.suffix, dir=FOLDER)
                self.file = os.fdopen(handle, "wb")
            self.file.write(json.dumps(record).encode() + b"\n")
            self.file.write(data)
            self.file.flush()

    def put_tensor(self, name: str, values: Values) -> None:
        about = {"name": name, "dtype": DTYPES[values.dtype], "shape": list(values.shape)}
        self.put({"tensor": about | {"bytes": len(values.data)}}, values.data)


writer = Writer(".records")


def fact(key: str, value: str = "") -> None:
    if (key, value) not in writer.facts:
        writer.facts.add((key, value))
        writer.put({"fact": [key, value]})


def tensor(name: str, values: Values) -> None:
    writer.written += len(values.data)
    if writer.is_full:
        fact("full")
    elif values.dtype in DTYPES:
        writer.put_tensor(name, values)


def end_pass(**about: Any) -> None:
    if not writer.is_full:
        writer.put({"pass": about})


def cache_name(layer: int, half: str) -> str:
    return f"model.layers.{layer}.self_attn.{half[0]}_cache"


def keeps(name: str) -> bool:
    """Whether `name` is in a layer that was asked for, is the input of one, or is in none."""
    found = re.search(r"(?:^|[./])(\d+)(?=[./\[]|$)", name)
    if LAYERS is None or found is None:
        return True
    is_whole_layer = found.end() == len(name)
    return f",{found[1]}," in LAYERS or (is_whole_layer and f",{int(found[1]) + 1}," in LAYERS)


@contextmanager
def guarded(task: str) -> Iterator[None]:
    """A failure of the capture is reported, and never reaches the command."""
    try:
        yield
    except Exception as error:
        fact("note", f"{task} failed: {type(error).__name__}: {str(error)[:300]}")
