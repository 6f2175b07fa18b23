"""Check the GGUF files of the families with newer blocks against llama.cpp and transformers."""

import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.torch import load_file

from consumers import formats
from consumers.formats import FLOAT_LIMIT, Bloomery, close, require
from fixture_makers import blocks, gguf_models
from oracle import llama_cpp, llama_cpp_converter
from oracle.folder import Tensors
from oracle.llama_cpp import LlamaCpp

PROMPT = "The café in the harbour serves tea to the user."
# Wide enough for k-quants.
MODELS = gguf_models.settings(hidden=256, head=64)
# llama.cpp looks GELU up in a table of f16, and is otherwise as exact as any f32 engine.
GELU_LIMIT = 2e-3
# One step of f32, as two libraries' exp may differ by that.
EXP_STEP = 2.0**-23
# bloomery keeps these in floats, or in blocks of 32, where llama-quantize does not.
OWN_TYPES = ("ssm_alpha", "ssm_beta", "ssm_ba", "ssm_out", "attn_k_b", "attn_v_b")
# A module, the tensor that held it whole, and those that took that one's place.
OLDER = {
    "qwen3-next": ("in_proj_qkvz", "ssm_in", ("attn_qkv", "attn_gate")),
    "deepseek-v3": ("kv_b_proj", "attn_kv_b", ("attn_k_b", "attn_v_b")),
}


@dataclass(frozen=True)
class Checks:
    llama: LlamaCpp
    tree: Path | None
    work: Path

    def source(self, name: str) -> Path:
        return sources(self.work) / name

    def written(self, name: str, bloomery: Bloomery) -> str:
        source = self.source(name)
        file = bloomery.convert(source, "ours.gguf", "--dtype", "f32")
        ids, found = self.llama.logits(file, PROMPT)
        expected = formats.logits(blocks.load(source), ids)
        said = close("logits", found, expected, GELU_LIMIT if "gemma" in name else FLOAT_LIMIT)
        back = formats.load_model(bloomery.convert(file, "back"))
        again = close("on the way back", formats.logits(back, ids), expected, FLOAT_LIMIT)
        same_tensors(source, bloomery.scratch / "back")
        return f"{said}, {again}, the same bits"

    def captured(self, name: str, scheme: str | None, bloomery: Bloomery) -> str:
        source, options = self.source(name), ("--quantize", scheme) if scheme else ()
        return self.agrees(source, bloomery.convert(source, "ours.gguf", *options), bloomery)

    def agrees(self, source: Path, file: Path, bloomery: Bloomery) -> str:
        program = self.llama.programs / "llama-completion"
        options = ("-n", "4", "--temp", "0", "-no-cnv", "--ignore-eos", "-c", "256", "-t", "1")
        diff: list[str | Path] = [bloomery.binary, "diff", source, "--json", "--", program]
        diff += ["-m", file, "-p", PROMPT, *options]
        done = subprocess.run(diff, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        require(done.returncode == 0, f"diff exited {done.returncode}: {done.stdout[-600:]!r}")
        return str(json.loads(done.stdout)["verdict"])

    def mix(self, name: str, bloomery: Bloomery) -> str:
        source, theirs = self.source(name), bloomery.scratch / "theirs.gguf"
        self.llama.call("quantize", bloomery.convert(source, "floats.gguf"), theirs, "Q4_K_M", "1")
        ours = bloomery.convert(source, "ours.gguf", "--quantize", "Q4_K_M")
        types = [
            {t.name: t.tensor_type for t in gguf.GGUFReader(f).tensors} for f in (ours, theirs)
        ]
        other = [key for key, kind in types[1].items() if types[0][key] != kind]
        other = [key for key in other if key.split(".")[-2] not in OWN_TYPES]
        require(not other, f"llama-quantize gives other types to {other}")
        bloomery.call("diff", source, theirs)
        return f"the types of {len(types[1])} tensors, diff agrees"

    def converted(self, name: str, bloomery: Bloomery) -> str:
        assert self.tree
        source = self.source(name)
        files = [converted(self.tree, self.work) / f"{name}{how}.gguf" for how in ("", "-fused")]
        ours = llama_cpp.decoded(bloomery.convert(source, "ours.gguf"))
        for file in files:
            bloomery.call("diff", source, file)
            again = llama_cpp.decoded(bloomery.convert(file, f"again-{file.name}"))
            require(again.keys() == ours.keys(), f"{file.name} is read as other tensors")
            for key, values in (*llama_cpp.decoded(file).items(), *again.items()):
                step = EXP_STEP if key.endswith("ssm_a") else 0
                same = key not in ours or np.allclose(values.ravel(), ours[key].ravel(), step, 0)
                require(same, f"{file.name} has another {key}")
        return f"the values of {len(ours)} tensors, diff agrees"

    def older(self, name: str, bloomery: Bloomery) -> str:
        """The layouts that llama.cpp's converter wrote at first, which kept one module whole."""
        source, settings = self.source(name), MODELS[name][1]
        new = gguf.GGUFReader(bloomery.convert(source, "new.gguf", "--dtype", "f32"))
        module, whole, parts = OLDER[name]
        fields = {key: field for key, field in new.fields.items() if not key.endswith("_mla")}
        tensors = {tensor.name: np.array(tensor.data) for tensor in new.tensors}
        for key, values in load_file(source / "model.safetensors").items():
            if key.endswith(f"{module}.weight"):
                block = f"blk.{key.split('.')[2]}"
                tensors[f"{block}.{whole}.weight"] = values.float().numpy()
                for part in parts:
                    del tensors[f"{block}.{part}.weight"]
        writer = copy_of(bloomery.scratch / "old.gguf", fields, tensors)
        if whole == "attn_kv_b":
            writer.add_head_count_kv(settings["num_attention_heads"])
            writer.add_key_length(settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"])
            writer.add_value_length(settings["v_head_dim"])
        llama_cpp.save(writer)
        return self.agrees(source, bloomery.scratch / "old.gguf", bloomery)

    def mxfp4(self, bloomery: Bloomery) -> str:
        assert self.tree
        source, theirs = bloomery.scratch / "source", bloomery.scratch / "theirs.gguf"
        shutil.copytree(self.source("gpt-oss"), source)
        blocks.store_as_mxfp4(source, seed=1)
        llama_cpp_converter.convert(self.tree, [(source, theirs, {})])
        ours = bloomery.convert(source, "ours.gguf")
        stored = [
            {t.name: t.data.tobytes() for t in gguf.GGUFReader(f).tensors if "exps.w" in t.name}
            for f in (ours, theirs)
        ]
        require(bool(stored[0]) and stored[0] == stored[1], "the converter writes other blocks")
        same_tensors(source, bloomery.convert(theirs, "back", "--to", "mxfp4"))
        return f"the bytes of {len(stored[0])} tensors, {self.agrees(source, ours, bloomery)}"


@cache
def sources(work: Path) -> Path:
    for name, (model_type, settings) in MODELS.items():
        gguf_models.write(work / "sources" / name, model_type, settings)
    return work / "sources"


@cache
def converted(tree: Path, work: Path) -> Path:
    root, fused = sources(work), {"fuse_gate_up_exps": True, "fuse_qkv": True}
    jobs = [
        (root / name, root / f"{name}{how}.gguf", options)
        for name in gguf_models.CONVERTIBLE
        for how, options in (("", {}), ("-fused", fused))
    ]
    llama_cpp_converter.convert(tree, jobs)
    return root


def copy_of(path: Path, fields: dict[str, Any], tensors: Tensors) -> Any:
    """A writer that holds these fields of a reader, and these tensors."""
    writer = gguf.GGUFWriter(path, fields["general.architecture"].contents())
    for key, field in fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    return writer


def same_tensors(source: Path, back: Path) -> None:
    """Experts may be stacked in one folder and not in the other, so the logits judge those."""
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (back, source))
    for key in ours.keys() & theirs.keys():
        require(bool((ours[key].float() == theirs[key].float()).all()), f"{key} has changed")


def checks(
    llama: LlamaCpp, tree: Path | None, work: Path
) -> Iterator[tuple[str, Callable[[Bloomery], str]]]:
    check = Checks(llama, tree, work)
    for name in MODELS:
        yield f"{name}, written", partial(check.written, name)
        for scheme in (None, "Q8_0", "Q4_K_M"):
            yield f"{name}, captured in {scheme or 'bf16'}", partial(check.captured, name, scheme)
        yield f"{name}, as llama-quantize's Q4_K_M", partial(check.mix, name)
        if tree and name in gguf_models.CONVERTIBLE:
            yield f"{name}, from llama.cpp's converter", partial(check.converted, name)
    for name in OLDER:
        yield f"{name}, in its older layout", partial(check.older, name)
    if tree:
        yield "gpt-oss in MXFP4", check.mxfp4
