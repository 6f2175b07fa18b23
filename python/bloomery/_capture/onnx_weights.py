"""Reads an ONNX graph's quantized weights, as codes `[out, in]` with scales and zero points."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from . import records
from .records import Values

# `accuracy_level` 4 rounds a product's input to 8 bits, in the blocks of its weights.
INT8_LEVEL = 4
USUAL_BLOCK = 32


class Codes(NamedTuple):
    """`(codes - zeros) * scales`, with a scale and a zero point for each `group` of columns."""

    bits: int
    group: int
    codes: Any
    scales: Any
    zeros: Any


class Node:
    def __init__(self, node: Any, stored: dict[str, Any], folder: Path) -> None:
        self.node, self.stored, self.folder = node, stored, folder
        self.settings = {own.name: onnx.helper.get_attribute_value(own) for own in node.attribute}

    def constant(self, index: int) -> Any:
        return self.named(self.node.input[index]) if index < len(self.node.input) else None

    def named(self, name: str) -> Any:
        if name not in self.stored:
            return None
        # Reading fills the tensor in, and the graph must stay small enough to be saved.
        copy = onnx.TensorProto()
        copy.CopyFrom(self.stored[name])
        return onnx.numpy_helper.to_array(copy, str(self.folder))


def unpacked(packed: Any, bits: int, rows: int, columns: int) -> Any:
    """Each byte holds its first code in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)
    return codes.reshape(rows, -1)[:, :columns]


def unsigned(values: Any) -> tuple[int, Any]:
    """The bits of an integer type, and its values counted from the lowest."""
    bits = int(values.dtype.name.rpartition("int")[2])
    return bits, values.astype(np.int16) + (0 if values.dtype.name[0] == "u" else 2 ** (bits - 1))


def packed_rows(node: Node, data: int, rows: int, columns: int, bits: int, group: int) -> Codes:
    scales, zeros = node.constant(2).reshape(rows, -1), node.constant(3)
    if zeros is None:
        zeros = np.full(scales.shape, 2 ** (bits - 1))
    elif zeros.dtype == np.uint8:
        zeros = unpacked(zeros, bits, *scales.shape)
    codes = unpacked(node.constant(data), bits, rows, columns)
    return Codes(bits, group, codes, scales, zeros.reshape(scales.shape))


def of_blocks(values: Any, scales: Any, zeros: Any, axis: int, block: int) -> Codes:
    """`values` is `[out, in]`. With no `block`, each index of `axis` has one scale."""
    bits, codes = unsigned(values)
    zeros = unsigned(np.zeros(scales.shape, values.dtype) if zeros is None else zeros)[1]
    if not block:
        shape = (len(codes), 1)
        scales, zeros = (np.broadcast_to(x.reshape(-1, 1), shape) for x in (scales, zeros))
    if (axis == 0) == bool(block) and scales.size > 1 and (block or np.ptp(scales)):
        raise ValueError("its scales lie along the other axis")
    return Codes(bits, block or codes.shape[1], codes, scales, zeros)


def matmul_n_bits(node: Node) -> Codes:
    rows, columns, group = (node.settings[key] for key in ("N", "K", "block_size"))
    if node.settings.get("accuracy_level") == INT8_LEVEL:
        is_usual = group == USUAL_BLOCK
        records.fact(*(("int8_blocks", "") if is_usual else ("assume", "activations=int8")))
    bits = node.settings.get("bits", 4)
    records.fact("assume", f"weights=int{bits}")
    if node.constant(4) is not None:
        raise ValueError("it has a `g_idx`")
    return packed_rows(node, 1, rows, columns, bits, group)


def gather_block_quantized(node: Node, reshaped: dict[str, str]) -> Codes | None:
    # A tied embedding reads the head's weight through a Reshape.
    node.stored = node.stored | {
        name: node.stored[own] for name, own in reshaped.items() if own in node.stored
    }
    table, group = node.constant(0), node.settings.get("block_size", 128)
    if table is None:
        return None
    if table.dtype != np.uint8:
        return of_blocks(table, node.constant(2), node.constant(3), 1, group)
    bits = node.settings.get("bits", 4)
    return packed_rows(node, 0, len(table), table[0].size * 8 // bits, bits, group)


def dequantize_linear(node: Node, is_transposed: bool) -> Codes | None:
    parts = [node.constant(index) for index in range(3)]
    if parts[0] is None or parts[0].ndim != 2 or "int" not in parts[0].dtype.name:
        return None
    axis = node.settings.get("axis", 1) % 2
    if is_transposed:
        parts, axis = [None if part is None else part.T for part in parts], 1 - axis
    return of_blocks(parts[0], parts[1], parts[2], axis, node.settings.get("block_size", 0))


def matmul_integer(node: Node) -> Codes | None:
    """onnxruntime's dynamic quantization, which keeps `NAME_scale` beside `NAME_quantized`."""
    records.fact("assume", "activations=int8-tensor")
    values = node.constant(1)
    scales = node.named(node.node.input[1].removesuffix("_quantized") + "_scale")
    if values is None or scales is None:
        return None
    return of_blocks(values.T, scales, node.constant(3), 0, 0)


def record(graph: Any, folder: Path) -> None:
    stored = {own.name: own for own in graph.initializer}
    reshaped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Reshape"}
    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    readers = {
        "MatMulNBits": matmul_n_bits,
        "GatherBlockQuantized": lambda node: gather_block_quantized(node, reshaped),
        "DequantizeLinear": lambda node: dequantize_linear(node, node.node.output[0] in multiplied),
        "MatMulInteger": matmul_integer,
    }
    writer, is_whole = records.Writer(".weights"), False
    for index, node in enumerate(graph.node):
        read = readers.get(node.op_type)
        found = read(Node(node, stored, folder)) if read else None
        if found is None:
            continue
        records.fact("assume", f"weights=int{found.bits}")
        if records.WANTS_WEIGHTS:
            is_lookup = node.op_type == "GatherBlockQuantized"
            about = np.array([found.bits, found.group, is_lookup], np.int64)
            writer.put_tensor(f"{index}.about", Values.of(about))
            writer.put_tensor(f"{index}.codes", Values.of(found.codes.astype(np.uint8)))
            writer.put_tensor(f"{index}.scales", Values.of(found.scales))
            writer.put_tensor(f"{index}.zeros", Values.of(found.zeros.astype(np.float32)))
            is_whole = True
    if is_whole:
        records.fact("checkpoint", writer.path)
