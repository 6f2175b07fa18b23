"""Check the GGUF files of the families with newer blocks against llama.cpp and transformers."""

import json
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file
from tokenizers import Tokenizer

from consumers import formats
from consumers.formats import FLOAT_LIMIT, Bloomery, close, require
from fixture_makers import gguf_models
from oracle import llama_cpp, llama_cpp_converter
from oracle.llama_cpp import AWKWARD, LlamaCpp

PROMPT = "The café in the harbour serves tea to the user."
# Wide enough for k-quants.
MODELS = gguf_models.settings(hidden=256, head=64)
# llama.cpp looks GELU up in a table of f16, and is otherwise as exact as any f32 engine.
GELU_LIMIT = 2e-3
# One step of f32, as two libraries' exp may differ by that.
EXP_STEP = 2.0**-23
# bloomery keeps these in floats, or in blocks of 32, where llama-quantize does not.
OWN_TYPES = ("ssm_alpha", "ssm_beta", "ssm_ba", "ssm_out", "attn_k_b", "attn_v_b")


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
        expected = formats.logits(formats.load_model(source), ids)
        said = close("logits", found, expected, GELU_LIMIT if "gemma" in name else FLOAT_LIMIT)
        back = formats.load_model(bloomery.convert(file, "back"))
        again = close("on the way back", formats.logits(back, ids), expected, FLOAT_LIMIT)
        same_tensors(source, bloomery.scratch / "back")
        return f"{said}, {again}, the same bits"

    def captured(self, name: str, scheme: str | None, bloomery: Bloomery) -> str:
        source = self.source(name)
        file = bloomery.convert(source, "ours.gguf", *(("--quantize", scheme) if scheme else ()))
        command = [self.llama.programs / "llama-completion", "-m", file, "-p", PROMPT, "-n", "4"]
        command += ["--temp", "0", "-no-cnv", "--ignore-eos", "-c", "256", "-t", "1"]
        diff = [bloomery.binary, "diff", source, "--json", "--", *command]
        done = subprocess.run(diff, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        require(done.returncode == 0, f"diff exited {done.returncode}: {done.stdout[-600:]!r}")
        return str(json.loads(done.stdout)["verdict"])

    def mix(self, name: str, bloomery: Bloomery) -> str:
        source, theirs = self.source(name), bloomery.scratch / "theirs.gguf"
        self.llama.call("quantize", bloomery.convert(source, "floats.gguf"), theirs, "Q4_K_M", "1")
        ours = bloomery.convert(source, "ours.gguf", "--quantize", "Q4_K_M")
        types = [{t.name: t.tensor_type for t in gguf.GGUFReader(f).tensors} for f in (ours, theirs)]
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

    def vocabulary(self, name: str, bloomery: Bloomery) -> str:
        """A published vocabulary on a tiny Gemma 4: read, written as a folder, and written again."""
        assert self.tree
        real = self.tree / "models" / f"ggml-vocab-{name}.gguf"
        fields = gguf.GGUFReader(real).fields
        size = len(fields["tokenizer.ggml.tokens"].data)
        model_type, settings = gguf_models.settings(hidden=8, head=4)["gemma4-experts"]
        folder = bloomery.scratch / "source"
        gguf_models.write(folder, model_type, settings | {"vocab_size": size})
        tiny = gguf.GGUFReader(bloomery.convert(folder, "tiny.gguf", "--no-verify"))
        writer = gguf.GGUFWriter(bloomery.scratch / "real.gguf", "gemma4")
        for source, prefix in ((tiny.fields, "gemma4."), (fields, "tokenizer.")):
            for key, field in source.items():
                if key.startswith(prefix):
                    writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        for tensor in tiny.tensors:
            writer.add_tensor(tensor.name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
        llama_cpp.save(writer)
        back = bloomery.convert(bloomery.scratch / "real.gguf", "back", "--no-verify")
        again = bloomery.convert(back, "again.gguf", "--no-verify")
        tokenizer, text = Tokenizer.from_file(str(back / "tokenizer.json")), " ".join(AWKWARD)
        expected = self.llama.ids(real, text)
        require(tokenizer.encode(text).ids == expected, "the folder gives other ids")
        require(self.llama.ids(again, text) == expected, "llama.cpp gives other ids for our file")
        return f"{len(expected)} ids, read and written again"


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
    for name in ("gemma-4", "qwen35") if tree else ():
        yield f"the vocabulary of {name}", partial(check.vocabulary, name)
