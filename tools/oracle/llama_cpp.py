"""Stock llama.cpp's programs, and GGUF files as the `gguf` package reads them."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from oracle.folder import Array, Checkpoint, Tensors

# Text on which tokenizers tend to differ.
AWKWARD = (
    "Hello, world!",
    " one leading space",
    "   three leading,  two inside and four trailing    ",
    "tabs\tand\r\nline ends\n\n\n    indented\n",
    "Naïve café, 1234567 and 3.14159 — 你好世界 🙂 👩‍👩‍👧",
    "it's I'LL don't can't 'quoted' (a+b)*c==d_e",
    "aaaaaaa the thethe" + " " * 19 + "end",
    "<|im_start|>user\nhi there<|im_end|> and after",
)
# Unquantized activations and cache, as far as llama.cpp can be told.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-repack", "-t", "1")


class Refused(Exception):
    """A llama.cpp program failed."""


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path

    def call(self, program: str, *args: str | Path) -> str:
        command = [self.programs / f"llama-{program}", *args]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()[-500:]
            raise Refused(f"llama-{program} exited {done.returncode}: {said}")
        return done.stdout.decode(errors="replace")

    def ids(self, model: Path, text: str) -> list[int]:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(text.encode())
            options = ("--ids", "--no-escape", "--log-disable")
            return list(json.loads(self.call("tokenize", "-m", model, "-f", file.name, *options)))

    def stops(self, model: Path) -> dict[str, int]:
        """The tokens at which it ends a reply, which it logs as it loads the vocabulary."""
        command = [str(self.programs / "llama-tokenize"), "-m", str(model), "-p", "a", "--ids"]
        log = subprocess.run(command, capture_output=True, text=True, check=True)
        found = re.findall(r"EOG token += (\d+) '(.*)'", log.stderr)
        return {text: int(id_) for id_, text in found}

    def logits(self, model: Path, prompt: str, context: int = 256) -> tuple[list[int], Array]:
        """The prompt's ids, and the logits at each."""
        # llama-results sizes its output without padding, and aborts unless it needs none.
        while len(self.ids(model, prompt)) % 4:
            prompt += "!"
        out = model.with_suffix(".results")
        self.call("results", "-m", model, "-p", prompt, "-o", out, "-c", str(context), *EXACT)
        found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
        ids = found["tokens"].reshape(-1).tolist()
        return ids, found["logits"].reshape(len(ids), -1)

    def greedy(self, model: Path, prompt: str, tokens: int) -> str:
        options = ("--temp", "0", "-no-cnv", "--no-display-prompt", "--no-warmup", "-c", "256")
        text = self.call(
            "completion", "-m", model, "-p", prompt, "-n", str(tokens), *options, *EXACT
        )
        return text.replace(" [end of text]", "").strip()


def decoded(*splits: Path) -> Tensors:
    """Every tensor in f32, under its GGUF name."""
    tensors = (tensor for split in splits for tensor in gguf.GGUFReader(split).tensors)
    return {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float32) for t in tensors}


def llama_name(key: str, layers: int) -> str:
    """The GGUF name of a Hugging Face Llama tensor."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    return str(names.get_name(key, try_suffixes=(".weight", ".bias")))


def paired(key: str, tensor: Array, head_dim: int, back: bool = False) -> Array:
    """Moves the q or k rows that rope pairs next to each other, or back again."""
    if ".q_proj." not in key and ".k_proj." not in key:
        return tensor
    halves = (head_dim // 2, 2) if back else (2, head_dim // 2)
    return tensor.reshape(-1, *halves, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def llama_writer(path: Path, architecture: str, model: Checkpoint) -> Any:
    """A writer that holds a one-layer Llama, and still needs a vocabulary."""
    config = model.config
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(1)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for key, tensor in model.tensors.items():
        writer.add_tensor(llama_name(key, 1), paired(key, tensor, head_dim))
    return writer


def save(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
