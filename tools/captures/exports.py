"""Each engine's own form of a model, made by that engine's tools when it is first asked for."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

QUANTIZE_ONNX = """
import sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
quantizer = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), block_size=32, is_symmetric=False)
quantizer.process()
quantizer.model.save_model_to_file(sys.argv[2], True)
"""


def run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")


@dataclass(frozen=True)
class Exports:
    folder: Path
    bloomery: Path
    llama_cpp: Path
    # llama.cpp's source, for its converter.
    llama_source: Path

    def made(self, name: str, *command: str | Path) -> Path:
        """`command` has `{}` in the place of what it writes."""
        path = self.folder / name
        if not path.exists():
            run(*(path if word == "{}" else word for word in command))
        return path

    def variant(self, smollm2: Path, name: str) -> Path:
        self.made(name, sys.executable, "-m", "captures.checkpoints", smollm2, self.folder)
        return self.folder / name

    def with_config(self, model: Path, name: str, **changes: object) -> Path:
        path = self.folder / name
        if not path.exists():
            shutil.copytree(model, path)
            config = json.loads((model / "config.json").read_text())
            (path / "config.json").write_text(json.dumps(config | changes))
        return path

    def gguf(self, model: Path, kind: str = "F16") -> Path:
        name = f"{model.name}-{kind}.gguf"
        if kind != "F16":
            return self.made(name, self.llama_cpp / "llama-quantize", self.gguf(model), "{}", kind)
        if model.name != "granite":
            return self.made(name, self.bloomery, "convert", model, "{}", "--dtype=f16")
        converter = self.llama_source / "convert_hf_to_gguf.py"
        return self.made(name, sys.executable, converter, model, "--outtype=f16", "--outfile", "{}")

    def mlx(self, model: Path) -> Path:
        convert = [sys.executable, "-m", "mlx_lm", "convert", "-q"]
        return self.made(f"{model.name}-mlx", *convert, "--hf-path", model, "--mlx-path", "{}")

    def genai(self, model: Path, precision: str) -> Path:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        options = ["-p", precision, "-c", str(self.folder), "--extra_options", "hf_token=false"]
        name = f"{model.name}-genai-{precision}"
        return self.made(name, *builder, "-i", model, "-o", "{}", *options)

    def onnx(self, model: Path) -> Path:
        export = [sys.executable, "-m", "captures.export_onnx"]
        return self.made(f"{model.name}.onnx", *export, model, "{}")

    def onnx_int4(self, model: Path) -> Path:
        quantize = [sys.executable, "-c", QUANTIZE_ONNX]
        return self.made(f"{model.name}-int4.onnx", *quantize, self.onnx(model), "{}")
