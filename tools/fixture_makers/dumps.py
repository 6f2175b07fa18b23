"""Write fixtures/dumps. Its README says which files come from their real producer."""

import argparse
import base64
import http.client
import io
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from oracle import compressed, dumpers, tiny_llama
from oracle.folder import read_json
from oracle.llama_cpp import LlamaCpp
from oracle.trace_hf import load, trace

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
OUT = FIXTURES / "dumps"
LLAMA = FIXTURES / "llama"
TEXT = read_json(FIXTURES / "llama.expect/text.json")
PROMPT, IDS = TEXT["prompt"], TEXT["ids"]
# Dumps of every stage take only the prompt's start, to stay small.
SHORT = IDS[:4]
SMALL_RUN = ("-t", "1", "-c", "256", "--no-warmup")
STEPS = 3
CAPACITY = 32


def wide_gemma(folder: Path) -> None:
    """Heads wide enough for llama.cpp to rotate a quantized cache, and two kinds of layer."""
    config = transformers.Gemma3TextConfig(
        vocab_size=283,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=128,
        query_pre_attn_scalar=128,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=32,
        max_position_embeddings=256,
        bos_token_id=276,
        eos_token_id=277,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    rng = np.random.default_rng(6)
    for name, tensor in sorted(model.named_parameters()):
        values = tiny_llama.parameter(rng, name, tuple(tensor.shape))
        tensor.data.copy_(torch.tensor(values - 1 if "norm" in name else values))
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(LLAMA / name, folder)


def save_slot(llama: LlamaCpp, model: Path, out: Path, *flags: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path: str, body: object) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", path, json.dumps(body))
        if (status := connection.getresponse().status) != 200:
            raise ConnectionError(f"llama-server answered {path} with {status}")

    options = ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", str(out.parent)]
    command = [str(llama.programs / "llama-server"), "-m", str(model), "-np", "1", *options]
    with subprocess.Popen([*command, *SMALL_RUN, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):
                try:
                    post("/completion", {"prompt": IDS, "n_predict": 2, "temperature": 0})
                    break
                except ConnectionError:
                    time.sleep(0.2)
            post("/slots/0?action=save", {"filename": out.name})
        finally:
            server.terminate()


def llama_cpp(llama: LlamaCpp, bloomery: Path, work: Path) -> None:
    out = OUT / "llama-cpp"
    out.mkdir()
    wide_gemma(OUT / "gemma3-wide")
    for name, source, dtype in (
        ("llama", LLAMA, "f16"),
        ("bf16", LLAMA, "bf16"),
        ("gemma3", OUT / "gemma3-wide", "f16"),
    ):
        command = [str(bloomery), "convert", str(source), f"{work / name}.gguf", "--dtype", dtype]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    kinds = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1")
    for kind in kinds:
        llama.call("quantize", work / "llama.gguf", work / f"{kind}.gguf", kind, "1")

    sessions: dict[str, tuple[str, ...]] = {
        "f16": ("llama", "-fa", "off"),
        "flash": ("llama", "-fa", "on"),
        "generated": ("llama", "--prompt-cache-all", "-n", "4", "--temp", "0"),
        "bf16": ("bf16",),
        "bf16-cache": ("llama", "-ctk", "bf16", "-ctv", "bf16", "-fa", "off"),
        "q4_0-rope-theta": ("q4_0", "--rope-freq-base", "10000"),
        "gemma3-q8_0-cache": ("gemma3", "-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on"),
    } | {kind: (kind,) for kind in kinds}
    for name, (model, *options) in sessions.items():
        run = ("-m", f"{work / model}.gguf", "-p", PROMPT, "-n", "1", "-no-cnv", *SMALL_RUN)
        llama.call("completion", *run, "--prompt-cache", out / f"{name}.session", *options)
    save_slot(llama, work / "llama.gguf", out / "slot.bin")
    logits = ("--save-logits", "--logits-output-dir", str(out))
    llama.call("debug", "-m", work / "llama.gguf", "-p", PROMPT, *logits, *SMALL_RUN)
    for text in out.glob("*.txt"):
        text.unlink()


def newest_llama_cpp(llama: LlamaCpp, work: Path) -> None:
    """Runs the GGUF files that `llama_cpp` has left in `work`."""
    out, model = OUT / "llama-cpp", work / "llama.gguf"
    run = ("-m", model, "-p", PROMPT, "-n", "1", "-no-cnv", *SMALL_RUN)
    llama.call("completion", *run, "--prompt-cache", out / "v11.session")
    save_slot(llama, model, out / "v4.slot")
    quantized = ("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on")
    save_slot(llama, work / "gemma3.gguf", out / "gemma3-q8_0-cache-v4.slot", *quantized)


def mlx_lm(work: Path) -> None:
    # mlx-lm reads only the older spelling of theta.
    model = Path(shutil.copytree(LLAMA, work / "mlx"))
    config = read_json(LLAMA / "config.json")
    (model / "config.json").write_text(json.dumps(config | config["rope_parameters"]))
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        (model / name).unlink(missing_ok=True)
    command = [sys.executable, "-m", "mlx_lm", "cache_prompt", "--model", str(model)]
    cache = ["--prompt-cache-file", str(OUT / "mlx-cache.safetensors")]
    subprocess.run([*command, "--prompt", PROMPT, *cache], check=True)


def polygraphy(work: Path) -> None:
    inner = re.compile(r"self_attn/[A-Z]|rotary_emb|act_fn|norm/(?!Mul)")
    for name, source, ids in (
        ("polygraphy", LLAMA, SHORT),
        ("polygraphy-bias", FIXTURES / "llama-bias-linear", [3, 1, 4]),
    ):
        graph = work / f"{name}.onnx"
        dumpers.export_onnx(load(source, attn="eager"), len(ids), graph)
        dumpers.polygraphy(graph, ids, OUT / f"{name}.json", lambda name: not inner.search(name))


def trtexec() -> None:
    """Some of Polygraphy's tensors, under trtexec's file names and with its headers."""
    (OUT / "trtexec").mkdir()
    arrays = dumpers.polygraphy_arrays(OUT / "polygraphy.json")
    wanted = re.compile(r"0/self_attn/v_proj|layers\.\d/Add|1/mlp/(up_proj|Mul)|logits")
    for index, name in enumerate(filter(wanted.search, arrays)):
        array = np.load(io.BytesIO(base64.b64decode(arrays[name])))
        widened = torch.tensor(array).bfloat16().float().numpy()
        shape = "".join(f"{length}, " for length in array.shape)
        header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape}), }}"
        header += " " * (16 - (len(header) + 11) % 16) + "\n"
        start = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()
        file = f"{index:04}_{name.replace('/', '_')}_to_float.npy"
        (OUT / "trtexec" / file).write_bytes(start + widened.tobytes())


def numpy_archives(work: Path) -> None:
    traced = trace(load(LLAMA), SHORT, work / "short.safetensors")
    stages = {name: tensor.numpy() for name, tensor in traced.items()}
    kept = re.compile(r"input_ids|embed_tokens|layers\.\d$|v_proj|down_proj$|lm_head")
    arrays: dict[str, Any] = {name: stages[name] for name in filter(kept.search, stages)}
    arrays["model.layers.0"] = np.asfortranarray(arrays["model.layers.0"][None])
    arrays["model.layers.1"] = arrays["model.layers.1"].astype(">f8")
    np.savez(OUT / "numpy.npz", **arrays, remark=np.array({"pickled": True}))
    own = {f"blk.{n:02}.out": stages[f"model.layers.{n}"] for n in range(2)}
    np.savez_compressed(OUT / "own-names.npz", **own, tokens=stages["input_ids"].astype(np.int32))


def debugger() -> None:
    dumpers.debugger(load(LLAMA, "bf16"), SHORT, OUT / "debugger")
    spare = re.compile(r"\.json|act_fn|rotary_emb|position_embeddings|layers\.0\.|[qkp]_proj_in")
    for path in (OUT / "debugger").iterdir():
        if spare.search(path.name):
            path.unlink()


def rounds(model: Any, ids: Sequence[int], cache: Any) -> Iterator[Any]:
    """The outputs of the prefill, and of greedy decode steps."""
    step = torch.tensor([ids])
    for _ in range(STEPS):
        output = model(step, past_key_values=cache, use_cache=True)
        yield output
        step = output.logits[:, -1:].argmax(-1)


def edge_llm(name: str, model: Any, scales: dict[str, Any] | None = None) -> None:
    """With `scales`, the cache is in FP8."""
    cache = transformers.DynamicCache(config=model.config)

    def scale(layer: int, half: str) -> Any:
        return scales[f"model.layers.{layer}.self_attn.{half}_scale"].half() if scales else 1

    def stored(x: Any, layer: int, half: str) -> Any:
        return (x / scale(layer, half)).clamp(-448, 448).to(torch.float8_e4m3fn) if scales else x

    def update(k: Any, v: Any, layer: int, *_: object) -> Any:
        k, v = (stored(x, layer, h).half() * scale(layer, h) for x, h in ((k, "k"), (v, "v")))
        return transformers.DynamicCache.update(cache, k, v, layer)

    cache.update = update
    tensors = {}
    for index, output in enumerate(rounds(model, IDS, cache)):
        length, logits = cache.get_seq_length(), output.logits[:, -1].float()
        tensors[f"round_{index}.logits"] = logits
        tensors[f"round_{index}.context_lengths"] = torch.tensor([length]).int()
        tensors[f"round_{index}.generated_token_ids"] = logits.argmax(-1).int()
        for layer, held in enumerate(cache.layers):
            halves = [stored(held.keys, layer, "k").half(), stored(held.values, layer, "v").half()]
            kv = torch.nn.functional.pad(
                torch.stack(halves, 1), (0, 0, 0, CAPACITY - length), value=7
            )
            tensors[f"round_{index}.layer_{layer}.kv"] = (
                kv.to(torch.float8_e4m3fn) if scales else kv
            )
    save_file(tensors, OUT / f"{name}.safetensors")


def edge_llm_dumps() -> None:
    edge_llm("edgellm", load(LLAMA, "f16"))
    cut = transformers.AutoModelForCausalLM.from_pretrained(
        LLAMA, dtype=torch.float16, num_hidden_layers=1
    )
    edge_llm("edgellm-one-layer", cut)
    folder = FIXTURES / "ct-fp8-static"
    model = tiny_llama.empty(read_json(folder / "config.json"), "f16")
    model.load_state_dict({k: torch.tensor(v) for k, v in compressed.decode(folder)[0].items()})
    edge_llm("edgellm-fp8", model, load_file(folder / "model.safetensors"))


def vllm(work: Path) -> None:
    stages = trace(load(LLAMA, "bf16"), IDS, work / "bf16.safetensors")
    states = torch.stack([stages["model.embed_tokens"], stages["model.layers.1"]], 1)
    save_file({"hidden_states": states, "token_ids": torch.tensor(IDS)}, OUT / "vllm.safetensors")


def sglang_pass(stages: dict[str, Any], rows: slice) -> dict[str, Any]:
    """What SGLang's hooks see of some tokens of a Llama."""

    def of(*names: str) -> Any:
        return torch.cat([stages[name][rows] for name in names], -1)

    saved = {"model.embed_tokens": of("model.embed_tokens")}
    for n in range(2):
        at = f"model.layers.{n}."
        normed, mlp_norm = of(at + "input_layernorm"), at + "post_attention_layernorm"
        saved |= {
            at + "input_layernorm": [normed, of(f"model.layers.{n - 1}")] if n else normed,
            at + "self_attn.qkv_proj": of(*(f"{at}self_attn.{x}_proj" for x in "qkv")),
            # All layers share this module, so the last one's output overwrites the others'.
            at + "self_attn.rotary_emb": [of(f"model.layers.1.self_attn.{x}_rope") for x in "qk"],
            at + "self_attn.attn": of(at + "self_attn.o_proj.input"),
            at + "self_attn.o_proj": of(at + "self_attn.o_proj"),
            mlp_norm: [of(mlp_norm), of(mlp_norm + ".input")],
            at + "mlp.gate_up_proj": of(at + "mlp.gate_proj", at + "mlp.up_proj"),
            at + "mlp.act_fn": of(at + "mlp.down_proj.input"),
            at + "mlp.down_proj": of(at + "mlp.down_proj"),
        }
    return saved | {
        "model.norm": [of("model.norm"), of("model.layers.1")],
        "model.forward_batch_info.input_ids": of("input_ids"),
        "model.forward_batch_info.seq_lens": torch.tensor([rows.stop]),
        "model.forward_batch_info.positions": torch.arange(rows.start, rows.stop),
        "model": of("model.norm"),
        "logits_processor": of("lm_head")[-1:].float(),
    }


def sglang(work: Path) -> None:
    model = load(LLAMA, "bf16")
    warm_up = trace(model, [5], work / "warm-up.safetensors")
    request = trace(model, IDS[:5], work / "request.safetensors", decode=1)
    passes = [sglang_pass(warm_up, slice(0, 1))]
    passes += [sglang_pass(request, rows) for rows in (slice(0, 4), slice(4, 5))]
    # SGLang 1.0.1 saves a pass before its logits exist, so those land in the next file.
    late = [{k: v for k, v in saved.items() if "layers" not in k} for saved in passes]
    logits = [saved.pop("logits_processor") for saved in late]
    for saved, before in zip(late[1:], logits, strict=False):
        saved["logits_processor"] = before
    for name, files in (("sglang", passes), ("sglang-late-logits", late)):
        folder = OUT / name / "TP0_PP0_Rank0_pid1"
        folder.mkdir(parents=True)
        for number, saved in enumerate(files):
            torch.save(saved, folder / f"Pass{number:05}.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bloomery", type=Path, help="writes the GGUF files that llama.cpp runs")
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("newest_llama_cpp", type=Path, help="the same, for session version 11")
    args = parser.parse_args()
    for old in OUT.glob("*"):
        if old.is_dir():
            shutil.rmtree(old)
        elif old.name != "README.md":
            old.unlink()
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        work = Path(folder)
        llama_cpp(LlamaCpp(args.llama_cpp), args.bloomery, work)
        newest_llama_cpp(LlamaCpp(args.newest_llama_cpp), work)
        mlx_lm(work)
        polygraphy(work)
        trtexec()
        numpy_archives(work)
        debugger()
        edge_llm_dumps()
        vllm(work)
        sglang(work)
