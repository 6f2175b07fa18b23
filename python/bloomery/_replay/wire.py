"""The messages between bloomery and Python: a line of JSON, then the bytes of its tensors."""

from __future__ import annotations

import ctypes
import json
import socket
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Message = dict[str, Any]

# Under their names in safetensors.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
TICK_SECONDS = 0.25


class Refusal(Exception):
    """A reason for giving no verdict, and what the user can do about it."""

    def __init__(self, problem: str, hint: str) -> None:
        super().__init__(problem)
        self.problem, self.hint = problem, hint


class Closed(BaseException):
    """bloomery has gone. A model's own `except Exception` must not hide that."""


def memory_of(tensor: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.reader = connection.makefile("rb")
        self.last_sent = time.monotonic()

    def send(self, message: Message, matrices: Sequence[Tensor] = ()) -> None:
        matrices = [matrix.to("cpu", torch.float32).contiguous() for matrix in matrices]
        header = message | {"shapes": [matrix.shape for matrix in matrices]}
        try:
            self.connection.sendall(json.dumps(header, allow_nan=False).encode() + b"\n")
            for matrix in matrices:
                self.connection.sendall(memory_of(matrix))
        except OSError as error:
            raise Closed from error
        self.last_sent = time.monotonic()

    def receive(self) -> Message:
        try:
            line = self.reader.readline()
        except OSError as error:
            raise Closed from error
        if not line.endswith(b"\n"):
            raise Closed
        message: Message = json.loads(line)
        return message

    def ask(self, **question: Any) -> Tensor:
        """One of bloomery's tensors: a weight, its quantization steps, or a recorded stage."""
        self.send({"ask": question})
        answer = self.receive()
        tensor = torch.empty(answer["shape"], dtype=DTYPES[answer["dtype"]], device="cpu")
        if tensor.nbytes and self.reader.readinto(memory_of(tensor)) != tensor.nbytes:
            raise Closed
        return tensor

    def tick(self) -> None:
        """Shows that the work goes on, as bloomery takes a long silence for a hang."""
        if time.monotonic() - self.last_sent > TICK_SECONDS:
            self.send({"tick": True})
