"""Check bloomery's GGUF files and tokenizers against stock llama.cpp, `gguf` and transformers.

Prints one line per check, and exits 1 if any fails.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from consumers import formats, gguf_blocks
from consumers.formats import FIXTURES, FLOAT_LIMIT, Bloomery, close, require
from consumers.gguf_blocks import GELU_LIMIT
from oracle import awq, llama_cpp, tiny_llama, tiny_tokenizer
from oracle.folder import Checkpoint, Json, read_json
from oracle.llama_cpp import AWKWARD, LlamaCpp
from real_model.variants import AWQ_GROUP, write_variant

PROMPT = "The first three planets from the Sun are Mercury,"
NEW_TOKENS = 24
PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o"),
    *("glm4", "qwen35", "deepseek-v3", "kimi-k2"),
)
TINY_PROMPT = "The café in the harbour serves tea to the user."

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 288}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
TINY |= {"pad_token_id": 277, "bos_token_id": 276, "eos_token_id": 277}


def rope(kind: str, **parameters: Any) -> Json:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **parameters}}


def longrope(original: int) -> Json:
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0], "long_factor": [1, 2, 3, 5, 8, 9.0]}
    lengths = {"original_max_position_embeddings": original}
    return rope("longrope", partial_rotary_factor=0.75, **factors, **lengths) | lengths


SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES: dict[str, tuple[str, Json]] = {
    "Llama, biases, linear rope": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32} | rope("linear", factor=4.0),
    ),
    "Llama, llama3 rope, tied": ("llama", {"tie_word_embeddings": True} | LLAMA3),
    "Llama, dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "Mistral": ("mistral", {"sliding_window": None}),
    "Mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Qwen2, YaRN": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "Qwen3, YaRN with its own gain": (
        "qwen3",
        {"head_dim": 32}
        | rope("yarn", factor=4.0, original_max_position_embeddings=128, attention_factor=1.3),
    ),
    "Qwen3-MoE": ("qwen3_moe", {"head_dim": 32, "norm_topk_prob": True} | EXPERTS),
    "Gemma3, five local layers to one": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_ROPE},
    ),
    "Gemma3, alternating layers": (
        "gemma3_text",
        GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "Phi3": ("phi3", {}),
    "Phi3, partial rotary, short LongRoPE": ("phi3", longrope(256)),
    "Phi3, partial rotary, long LongRoPE": ("phi3", longrope(8)),
}


@dataclass(frozen=True)
class Checks:
    llama: LlamaCpp

    def same_ids(self, file: Path, expected: dict[str, list[int]]) -> str:
        for text, ids in expected.items():
            found = self.llama.ids(file, text)
            require(found == ids, f"llama.cpp reads {text!r} as {found}, not {ids}")
        return f"ids of {len(expected)} texts"

    def same_logits(self, source: Path, bloomery: Bloomery, limit: float = FLOAT_LIMIT) -> str:
        file = bloomery.convert(source, "tiny.gguf", "--dtype", "f32")
        ids, found = self.llama.logits(file, TINY_PROMPT)
        bloomery.call("diff", source, file)
        return close("logits", found, bloomery.logits(source, ids), limit) + ", diff agrees"

    def family(self, model_type: str, settings: Json, bloomery: Bloomery) -> str:
        config = transformers.AutoConfig.for_model(model_type, **(TINY | settings))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        rng = np.random.default_rng(0)
        for name, tensor in model.named_parameters():
            # Stacked experts are seeded as one tall matrix.
            shape = tuple(tensor.flatten(0, 1).shape if tensor.ndim == 3 else tensor.shape)
            values = tiny_llama.parameter(rng, name, shape)
            tensor.data.copy_(torch.tensor(values).reshape(tensor.shape))
        source = bloomery.scratch / "source"
        model.save_pretrained(source)
        tiny_tokenizer.write(source)
        said = self.same_logits(
            source, bloomery, GELU_LIMIT if "gemma" in model_type else FLOAT_LIMIT
        )
        back, ids = bloomery.convert(bloomery.scratch / "tiny.gguf", "back"), list(range(24))
        found, expected = (formats.logits(m.eval(), ids) for m in (formats.load_model(back), model))
        return f"{said}, {close('transformers on the way back', found, expected, FLOAT_LIMIT)}"

    def sentencepiece(self, name: str, bloomery: Bloomery) -> str:
        root, source = FIXTURES / "sentencepiece", bloomery.scratch / "source"
        for folder in ("internlm2", name):
            shutil.copytree(root / folder, source, dirs_exist_ok=True)
        expected = read_json(root / "ids.json")[name]
        tokenizer = formats.load_tokenizer(bloomery.convert(source, "folder"))
        for text, ids in expected.items():
            require(tokenizer.encode(text) == ids, f"transformers reads {text!r} otherwise")
        said = f"transformers: ids of {len(expected)} texts"
        if name not in ("internlm2", "prefixed"):
            return said
        # `convert` warns of the symbols, and a NUL ends a token's text in llama.cpp.
        odd = ("\0", "<sym>") if name == "prefixed" else ("\0",)
        usual = {t: ids for t, ids in expected.items() if t and not any(o in t for o in odd)}
        logits = self.same_logits(source, bloomery)
        return (
            f"{said}; llama.cpp: {self.same_ids(bloomery.scratch / 'tiny.gguf', usual)}, {logits}"
        )

    def pre_tokenizers(self, model: Path, bloomery: Bloomery) -> str:
        """Tiny `internlm2` files from `gguf`'s writer, with the model's tokens under each name."""
        tokenizer = read_json(model / "tokenizer.json")
        bpe, special = tokenizer["model"], {token["id"] for token in tokenizer["added_tokens"]}
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
        config = TINY | {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": len(bpe["vocab"])}
        settings: Json = config | {"rms_norm_eps": 1e-5, "rope_theta": 1e4}
        tiny = Checkpoint(settings, tiny_llama.weights_of(tiny_llama.seeded(settings, "f32", 0)))
        text = " ".join(AWKWARD) + " camelCaseHTML a/b/\n/c"
        for name in PRE_TOKENIZERS:
            file = bloomery.scratch / f"{name}.gguf"
            writer = llama_cpp.llama_writer(file, "internlm2", tiny)
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(name)
            writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
            writer.add_token_types([3 if n in special else 1 for n in range(len(bpe["vocab"]))])
            writer.add_token_merges(merges)
            writer.add_bos_token_id(1)
            llama_cpp.save(writer)
            expected = {text: generate(bloomery, file, text, 0)["prompt_ids"]}
            self.same_ids(file, expected)
            folder = bloomery.convert(file, name, "--no-verify")
            self.same_ids(bloomery.convert(folder, f"{name}-again.gguf", "--no-verify"), expected)
        ids, found = self.llama.logits(file, TINY_PROMPT)
        logits = close("logits", found, bloomery.logits(file, ids), FLOAT_LIMIT)
        return f"ids under {len(PRE_TOKENIZERS)} names, read and written again, {logits}"

    def same_continuation(self, file: Path, bloomery: Bloomery) -> str:
        ours = generate(bloomery, file, PROMPT, NEW_TOKENS)
        text, said = ours["text"].strip(), f"{len(ours['ids'])} greedy tokens"
        direct = self.llama.greedy(file, PROMPT, NEW_TOKENS)
        if direct == text:
            return said
        # Against blocks llama.cpp rounds activations to 8 bits, which can flip a close choice. On
        # its own expansion of the file it does not, and there it must agree.
        expanded = file.with_suffix(".f32")
        self.llama.call("quantize", "--allow-requantize", file, expanded, "F32", "1")
        theirs = self.llama.greedy(expanded, PROMPT, NEW_TOKENS)
        require(theirs == text, f"llama.cpp continues {theirs!r}, bloomery {text!r}")
        shared = max(n for n in range(len(text) + 1) if direct.startswith(text[:n]))
        return f"{said} once expanded to F32 ({shared} of {len(text)} characters on the blocks)"

    def written(self, source: Path, options: tuple[str, ...], bloomery: Bloomery) -> str:
        file = bloomery.convert(source, "model.gguf", *options)
        tokenizer = formats.load_tokenizer(source)
        said = [
            self.same_ids(file, {text: tokenizer.encode(text) for text in AWKWARD}),
            # An exact conversion is held to its source; a rounded one, to what bloomery reads back.
            same_bits(file, file if options else source, bloomery),
            self.same_continuation(file, bloomery),
        ]
        bloomery.call("diff", source, file)
        return ", ".join([*said, "diff agrees"])

    def from_awq(self, model: Path, bloomery: Bloomery) -> str:
        packed = awq.quantize(Checkpoint.read(model), AWQ_GROUP)
        return self.written(write_variant(bloomery.scratch / "awq", packed, model), (), bloomery)

    def read(self, model: Path, mix: str, bloomery: Bloomery) -> str:
        file = bloomery.scratch / f"{mix}.gguf"
        self.llama.call("quantize", bloomery.convert(model, "float.gguf", "--no-verify"), file, mix)
        said = [same_bits(file, file, bloomery), self.same_continuation(file, bloomery)]
        bloomery.call("diff", model, file)
        return ", ".join([*said, "diff agrees"])


def generate(bloomery: Bloomery, model: Path, prompt: str, tokens: int) -> Json:
    run = [str(bloomery.binary), "run", str(model), "--prompt", prompt, "-n", str(tokens), "--json"]
    run.append("--set=quantize.activations=off")
    return dict(json.loads(subprocess.run(run, capture_output=True, check=True).stdout))


def same_bits(file: Path, model: Path, bloomery: Bloomery) -> str:
    """Whether `gguf` decodes `file` to the weights that bloomery decodes `model` to."""
    dense = ("--to", "dense", "--dtype", "f32", "--no-verify")
    ours, theirs = (
        Checkpoint.read(bloomery.convert(model, "dense", *dense)),
        llama_cpp.decoded(file),
    )
    for key, tensor in ours.tensors.items():
        name = llama_cpp.llama_name(key, ours.config["num_hidden_layers"])
        # A folder repeats a quantized embedding as its head.
        stored = theirs.get(name, theirs["token_embd.weight"])
        expected = llama_cpp.paired(key, tensor, ours.config["head_dim"])
        require(stored.tobytes() == expected.tobytes(), f"`gguf` decodes {name} otherwise")
    require(len(ours.tensors) >= len(theirs), "the file has tensors that bloomery did not read")
    return f"bits of {len(theirs)} tensors"


def checks(
    args: argparse.Namespace, model: Path
) -> Iterator[tuple[str, Callable[[Bloomery], str]]]:
    check = Checks(LlamaCpp(args.llama_cpp))
    for name, (model_type, settings) in FAMILIES.items():
        yield f"tiny {name}", partial(check.family, model_type, settings)
    yield "tiny InternLM2, biases", partial(check.same_logits, FIXTURES / "internlm2")
    for name in ("internlm2", "prefixed", "normalized", "unigram"):
        yield f"tiny SentencePiece, {name}", partial(check.sentencepiece, name)
    yield "tiny internlm2 files, pre-tokenizers", partial(check.pre_tokenizers, model)
    yield "the model in floats", partial(check.written, model, ())
    for kind in ("Q8_0", "Q4_0"):
        yield f"the model as {kind}", partial(check.written, model, ("--quantize", kind))
    yield "the model from AWQ", partial(check.from_awq, model)
    yield "the model as llama-quantize's Q4_K_M", partial(check.read, model, "Q4_K_M")
    yield from gguf_blocks.checks(check.llama, args.llama_source, args.work)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--llama-source", type=Path, help="its source, to check its converter too")
    return formats.run(parser, checks)
