"""Reads and writes Hugging Face folders as numpy arrays."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Array = NDArray[Any]
Tensors = dict[str, Array]
Json = dict[str, Any]

# Importing ml_dtypes is also what lets safetensors hand BF16 to numpy.
BF16 = ml_dtypes.bfloat16

SIDE_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


@dataclass(frozen=True)
class Checkpoint:
    config: Json
    tensors: Tensors

    @staticmethod
    def read(folder: Path) -> "Checkpoint":
        tensors: Tensors = {}
        for shard in sorted(folder.glob("model*.safetensors")):
            tensors |= load_file(shard)
        if not tensors:
            raise FileNotFoundError(f"{folder} holds no model*.safetensors")
        return Checkpoint(read_json(folder / "config.json"), tensors)

    def write(self, folder: Path) -> None:
        write_json(folder / "config.json", self.config)
        write_tensors(folder / "model.safetensors", self.tensors)

    def edited(self, config: Json | None = None, tensors: Tensors | None = None) -> "Checkpoint":
        return Checkpoint(self.config | (config or {}), self.tensors | (tensors or {}))


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def write_json(path: Path, value: Json) -> None:
    path.unlink(missing_ok=True)  # It may be a link into the source model.
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Tensors) -> None:
    path.unlink(missing_ok=True)
    # safetensors writes an array's memory as it lies, so a transposed view would be scrambled.
    in_order = {name: t if t.flags.c_contiguous else t.copy("C") for name, t in tensors.items()}
    save_file(in_order, path, {"format": "pt"})


def sort_metadata(path: Path) -> None:
    """safetensors writes metadata in hash order, which changes from run to run."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        if "__metadata__" in header:
            header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
            file.seek(8)
            file.write(json.dumps(header, separators=(",", ":")).encode().ljust(size))


def fresh(folder: Path) -> Path:
    """Makes `folder` exist and be empty."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


def side_files(folder: Path) -> list[Path]:
    return [folder / name for name in SIDE_FILES if (folder / name).exists()]
