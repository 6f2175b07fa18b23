"""Write the tiny seeded checkpoints in fixtures/, and what transformers makes of each."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from oracle import awq, compressed, internlm2, tiny_llama, tiny_tokenizer
from oracle.folder import (
    BF16,
    Checkpoint,
    Json,
    Tensors,
    fresh,
    read_json,
    side_files,
    sort_metadata,
    write_json,
    write_tensors,
)
from oracle.recording import text_expectation, trace_with_bare_hooks
from oracle.trace_hf import load, trace

PROMPT = "The café in 東京 serves tea, 5€"
DECODE_STEPS = 4
AWQ_GROUP = 32

COMMON = {"num_hidden_layers": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5}
WITH_TOKENIZER = {
    "vocab_size": 283,
    "bos_token_id": tiny_tokenizer.BOS,
    "eos_token_id": tiny_tokenizer.EOS,
}
WITHOUT_TOKENIZER = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2}
BARE_IDS = [1, *((37 * n * n + 11 * n + 5) % 101 for n in range(19))]


def shape(hidden: int, heads: int, kv_heads: int, head_dim: int, intermediate: int) -> Json:
    return COMMON | {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": intermediate,
    }


def rope(kind: str, theta: float, **more: float) -> Json:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta} | more}


def new_fixture(root: Path, name: str, like: Path | None = None) -> tuple[Path, Path]:
    """An empty NAME and NAME.expect, the first with the side files of `like`."""
    folder = fresh(root / name)
    for file in side_files(like) if like else ():
        shutil.copyfile(file, folder / file.name)
    return folder, fresh(root / f"{name}.expect")


def first_layer(weights: Tensors) -> Tensors:
    """Enough to test a decoder exactly; the trace covers the rest in less space."""
    return {name: t for name, t in weights.items() if ".layers.0." in name and "_proj." in name}


def make_llama(root: Path) -> list[int]:
    folder, expect = new_fixture(root, "llama")
    config = shape(64, 8, 2, 16, 96) | WITH_TOKENIZER | rope("default", 100000.0)
    tiny_llama.seeded(config, "bf16", seed=1).save_pretrained(folder)
    tiny_tokenizer.write(folder)

    model = load(folder, attn="eager")
    text = text_expectation(model, AutoTokenizer.from_pretrained(folder), PROMPT)
    write_json(expect / "text.json", text)
    ids: list[int] = text["ids"]
    trace(model, ids, expect / "trace.safetensors")
    trace(model, ids, expect / "trace-decode.safetensors", DECODE_STEPS)
    trace_with_bare_hooks(model, ids, expect / "trace-hooks.safetensors")
    for dtype in ("f16", "bf16"):
        trace(load(folder, dtype, "eager"), ids, expect / f"trace-{dtype}.safetensors")
    return ids


def make_bias_linear(root: Path) -> None:
    folder, expect = new_fixture(root, "llama-bias-linear")
    config = shape(30, 6, 2, 10, 43) | WITHOUT_TOKENIZER | rope("linear", 10000.0, factor=4.0)
    config |= {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-3}
    tiny_llama.seeded(config, "f32", seed=2).save_pretrained(folder)

    saved = read_json(folder / "config.json")
    parameters = saved.pop("rope_parameters")
    saved |= {
        "torch_dtype": saved["dtype"],
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": {"type": "linear", "factor": parameters["factor"]},
    }
    del saved["dtype"], saved["transformers_version"]
    write_json(folder / "config.json", dict(sorted(saved.items())))
    trace(load(folder, attn="eager"), BARE_IDS, expect / "trace.safetensors")


def make_tied_rope3(root: Path) -> None:
    folder, expect = new_fixture(root, "llama-tied-rope3")
    # Wavelengths are 6.3, 17.7, 50 and up; the bands change at 32 / 4 and at 32 / 1.
    bands = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    config = (
        shape(36, 6, 3, 12, 40) | WITHOUT_TOKENIZER | rope("llama3", 500.0, factor=8.0, **bands)
    )
    model = tiny_llama.seeded(config | {"tie_word_embeddings": True}, "f16", seed=3)
    model.save_pretrained(folder, max_shard_size="24KB")
    trace(load(folder, attn="eager"), BARE_IDS, expect / "trace.safetensors")


def make_dynamic(root: Path) -> None:
    folder, expect = new_fixture(root, "llama-dynamic")
    config = shape(24, 6, 2, 8, 40) | WITHOUT_TOKENIZER | rope("dynamic", 10000.0, factor=2.0)
    # Shorter than the prefill, so that pass and every decode step each have their own base.
    config["max_position_embeddings"] = 12
    tiny_llama.seeded(config, "bf16", seed=4).save_pretrained(folder)
    trace(load(folder, attn="eager"), BARE_IDS, expect / "trace.safetensors", DECODE_STEPS)


def expect_awq(expect: Path, source: Checkpoint, packed: Checkpoint, ids: list[int]) -> None:
    decoded = awq.decode(packed.tensors)
    model = tiny_llama.with_weights(source.config, source.tensors | decoded)
    trace(model, ids, expect / "trace.safetensors")
    write_tensors(expect / "weights.safetensors", first_layer(widened(source) | decoded))


def widened(source: Checkpoint) -> Tensors:
    return {name: tensor.astype(np.float32) for name, tensor in source.tensors.items()}


def make_awq_llamas(root: Path, ids: list[int]) -> None:
    source = Checkpoint.read(root / "llama")
    correct = awq.quantize(source, AWQ_GROUP)
    for module in awq.packed_modules(correct.tensors):
        if np.ptp(awq.unpack(correct.tensors[f"{module}.qzeros"])) != awq.MAX_CODE:
            raise ValueError(f"the zero points of {module} do not reach both 0 and 15")
    for name, packed in (("awq-llama", correct), ("awq-llama-clamped", awq.clamp(correct))):
        folder, expect = new_fixture(root, name, like=root / "llama")
        packed.write(folder)
        expect_awq(expect, source, packed, ids)


def make_internlm2s(root: Path, ids: list[int]) -> None:
    config = shape(96, 6, 2, 16, 32) | WITH_TOKENIZER | rope("default", 1000000.0)
    model = tiny_llama.seeded(config | {"attention_bias": True}, "bf16", seed=5)
    weights = tiny_llama.weights_of(model)
    twin = Checkpoint(
        model.config.to_dict(), {name: tensor.astype(BF16) for name, tensor in weights.items()}
    )
    relaid = internlm2.relay(twin)

    folder, expect = new_fixture(root, "internlm2", like=root / "llama")
    relaid.write(folder)
    internlm2.claim_tokenizer(folder)
    trace(tiny_llama.with_weights(twin.config, weights), ids, expect / "trace.safetensors")
    write_tensors(expect / "weights.safetensors", weights)

    # Rows are quantized one by one, so the twin's packing decodes to the same numbers as `wqkv`'s.
    folder, expect = new_fixture(root, "awq-internlm2", like=root / "internlm2")
    awq.quantize(relaid, AWQ_GROUP).write(folder)
    expect_awq(expect, twin, awq.quantize(twin, AWQ_GROUP), ids)


def make_compressed(root: Path, name: str, ids: list[int]) -> None:
    folder, expect = new_fixture(root, name, like=root / "llama")
    compressed.quantize(root / "llama", folder, compressed.RECIPES[name], ids)
    weights, groups = compressed.decode(folder)
    model = tiny_llama.with_weights(read_json(folder / "config.json"), weights)
    trace(model, ids, expect / "trace.safetensors")
    quantized = {f"{module}.weight": weights[f"{module}.weight"] for module in groups}
    alike = len(set(groups.values())) == 1
    write_tensors(expect / "weights.safetensors", first_layer(quantized) if alike else quantized)
    write_json(expect / "groups.json", groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[2] / "fixtures"
    parser.add_argument("out", type=Path, nargs="?", default=default, help="default: fixtures/")
    root = parser.parse_args().out
    torch.set_num_threads(1)  # The order of a sum depends on the thread count.

    ids = make_llama(root)
    make_bias_linear(root)
    make_tied_rope3(root)
    make_dynamic(root)
    make_awq_llamas(root, ids)
    make_internlm2s(root, ids)
    for name in compressed.RECIPES:
        make_compressed(root, name, ids)
    for path in root.glob("*.expect/trace*.safetensors"):
        sort_metadata(path)
