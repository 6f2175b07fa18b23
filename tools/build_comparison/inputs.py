"""Writes the inputs that fixtures/ lacks, above all broken copies of a checkpoint of any family."""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

MISNAMED, WITH_TOKENIZER, NAME_MAP = "misnamed", "with-tokenizer", "name-map"
# Safetensors starts with its header's length, in this many bytes.
LENGTH_BYTES = 8

# The changed files of a copy. With none, the fault does not apply to this checkpoint.
Changes = dict[str, bytes]


def has_safetensors(model: Path) -> bool:
    return any(model.glob("*.safetensors"))


def split(file: Path) -> tuple[bytes, bytes]:
    """A safetensors file's header, with its length, and its data."""
    contents = file.read_bytes()
    end = LENGTH_BYTES + int.from_bytes(contents[:LENGTH_BYTES], "little")
    return contents[:end], contents[end:]


def last_matrix(header: bytes) -> tuple[str, dict[str, Any]]:
    entries = json.loads(header[LENGTH_BYTES:])
    name = max(name for name, entry in entries.items() if len(entry.get("shape", [])) >= 2)
    return name, entries[name]


def misnamed(model: Path) -> Changes:
    file = max(model.glob("*.safetensors"))
    header, data = split(file)
    name, _ = last_matrix(header)
    return {file.name: header.replace(f'"{name}"'.encode(), f'"{name[:-1]}_"'.encode()) + data}


def halves_exchanged(model: Path) -> Changes:
    if not has_safetensors(model):
        return {}
    file = max(model.glob("*.safetensors"))
    header, data = split(file)
    _, entry = last_matrix(header)
    (first, end), rows = entry["data_offsets"], entry["shape"][0]
    middle = first + (end - first) // rows * (rows // 2)
    return {file.name: header + data[:first] + data[middle:end] + data[first:middle] + data[end:]}


def keys_and_values_exchanged(model: Path) -> Changes:
    def other(match: re.Match[bytes]) -> bytes:
        return match[1] + (b"v_proj" if match[2] == b"k" else b"k_proj")

    changes = {}
    for file in model.glob("*.safetensors*"):
        header, data = (file.read_bytes(), b"") if file.suffix == ".json" else split(file)
        if (edited := re.sub(rb"(layers\.1\.self_attn\.)([kv])_proj", other, header)) != header:
            changes[file.name] = edited + data
    return changes


def setting_changed(key: str, value: float, model: Path) -> Changes:
    config = (model / "config.json").read_text(encoding="utf-8")
    edited = re.sub(rf'("(?:{key})": *)[-+.\de]+', rf"\g<1>{value}", config)
    return {"config.json": edited.encode()} if edited != config else {}


FAULTS: dict[str, Callable[[Path], Changes]] = {
    "wrong-rows": halves_exchanged,
    "wrong-keys": keys_and_values_exchanged,
    "wrong-theta": partial(setting_changed, "rope_theta", 70.0),
    "wrong-eps": partial(setting_changed, "rms_norm_eps|layer_norm_epsilon", 0.25),
}


def faults_of(model: Path) -> list[str]:
    return [name for name, fault in FAULTS.items() if fault(model)]


def tokenizer_added(model: Path) -> Changes:
    """Calibration needs text, so a model with no tokenizer gets a token for each letter."""
    if any(model.glob("tokenizer*")):
        return {}
    vocab = {letter: index for index, letter in enumerate("? abcdefghijklmnopqrstuvwxyz")}
    letters = {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": letters}
    return {"tokenizer.json": json.dumps(tokenizer).encode()}


def write(model: Path, folder: Path) -> None:
    copies = {name: FAULTS[name](model) for name in faults_of(model)}
    copies[WITH_TOKENIZER] = tokenizer_added(model)
    if has_safetensors(model):
        copies[MISNAMED] = misnamed(model)
    for name, changes in copies.items():
        (folder / name).mkdir()
        for source in filter(Path.is_file, model.iterdir()):
            shutil.copyfile(source, folder / name / source.name)
        for file, contents in changes.items():
            (folder / name / file).write_bytes(contents)


def write_name_map(folder: Path) -> None:
    """Names the tensors of fixtures/dumps/own-names.npz."""
    (folder / NAME_MAP).write_text("blk\\.(\\d+)\\.out -> model.layers.$1\ntokens -> input_ids\n")
