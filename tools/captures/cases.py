"""The runs, by name. Each gives the arguments of `bloomery diff`, and the cause to be named."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from captures.exports import Exports

PROMPT = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is"
IDS = "504,3575,282,4649,314,7042,30,378,3575,282,7158,314,7268,30,378,3575,282,7476,314"
ENGINES = Path(__file__).with_name("engines")
PYTHON = sys.executable
# Far enough from 1e-5 to show through 4-bit weights.
EPSILON = 0.01
Words = list[str | Path]


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    # Making them may export the model.
    engine: Callable[[], Words]
    cause: str | None = None


def of_model(name: str, model: Path, exports: Exports) -> Iterator[Case]:
    key = "layer_norm_epsilon" if name == "gpt2" else "rms_norm_eps"

    def case(title: str, engine: Callable[[], Words], cause: str | None = None) -> Case:
        return Case(f"{name}/{title}", model, engine, cause)

    def wrong() -> Path:
        return exports.with_config(model, f"{name}-epsilon", **{key: EPSILON})

    def llama_cpp(kind: str, *flags: str) -> Words:
        program, file = exports.llama_cpp / "llama-completion", exports.gguf(model, kind)
        return [
            "--",
            program,
            "-m",
            file,
            "-p",
            PROMPT,
            "-n",
            "6",
            "-no-cnv",
            "--temp",
            "0",
            *flags,
        ]

    def mlx(folder: Path) -> Words:
        generate = [PYTHON, "-m", "mlx_lm", "generate", "--ignore-chat-template"]
        return ["--", *generate, "--model", folder, "--prompt", PROMPT, "-m", "4"]

    def script(file: str, *arguments: str | Path) -> Words:
        return ["--", PYTHON, ENGINES / f"with_{file}.py", *arguments]

    architecture = {"smollm2": "llama"}.get(name, name)
    gguf_key = "layer_norm_epsilon" if name == "gpt2" else "layer_norm_rms_epsilon"
    override = f"{architecture}.attention.{gguf_key}=float:{EPSILON}"
    yield case("llama.cpp", lambda: llama_cpp("F16"))
    yield case("llama.cpp-Q4_K_M", lambda: llama_cpp("Q4_K_M"))
    yield case(
        "llama.cpp-epsilon", lambda: llama_cpp("Q4_K_M", "--override-kv", override), "norm-eps"
    )
    yield case("mlx", lambda: mlx(model))
    yield case("mlx-4bit", lambda: mlx(exports.mlx(model)))
    yield case("mlx-epsilon", lambda: mlx(wrong()), "norm-eps")
    yield case("transformers", lambda: script("transformers", model, PROMPT, "Once upon a time"))
    yield case("transformers-epsilon", lambda: script("transformers", wrong(), PROMPT), "norm-eps")
    yield case("onnx", lambda: [exports.onnx(model)])
    yield case("onnx-int4", lambda: [exports.onnx_int4(model)])
    yield case("onnx-epsilon", lambda: [exports.onnx(wrong())], "norm-eps")
    yield case("openvino", lambda: script("openvino", exports.onnx(model), IDS))
    yield case("openvino-int4", lambda: script("openvino", exports.onnx_int4(model), IDS, "f32"))
    yield case(
        "openvino-epsilon",
        lambda: script("openvino", exports.onnx(wrong()), IDS, "f32"),
        "norm-eps",
    )
    if name == "gpt2":  # It has no rope, and onnxruntime-genai does not build it.
        return
    yield case(
        "llama.cpp-theta", lambda: llama_cpp("F16", "--rope-freq-base", "10000"), "rope-theta"
    )
    yield case("genai", lambda: script("genai", exports.genai(model, "fp32"), PROMPT))
    yield case("genai-int4", lambda: script("genai", exports.genai(model, "int4"), PROMPT))
    yield case(
        "genai-epsilon", lambda: script("genai", exports.genai(wrong(), "int4"), PROMPT), "norm-eps"
    )
    if name == "smollm2":
        yield case("llama.cpp-cache", lambda: llama_cpp("F16", "-ctk", "q8_0", "-ctv", "q4_0"))
        yield case("llama.cpp-chunks", lambda: llama_cpp("F16", "-ub", "8", "-fa", "off"))
        yield case("llama.cpp-light", lambda: ["--light", *llama_cpp("Q4_K_M")])
        # A long prompt shows that attention sums in f16.
        long = ["-p", " ".join(f"{n} times {n} is {n * n}." for n in range(50))]
        yield case("llama.cpp-long", lambda: ["--layers=0,1", *llama_cpp("F16", *long)])
        yield case("vllm", lambda: script("vllm", model, IDS, "1"))
        yield case("vllm-ranks", lambda: script("vllm", model, IDS, "3"))
        yield case("vllm-epsilon", lambda: script("vllm", wrong(), IDS, "1"), "norm-eps")
        # mlx-lm 0.32 does not read `rope_parameters`, in which transformers 5 saves theta.
        resaved = exports.variant(model, "resaved")
        yield Case("smollm2/mlx-rope-parameters", resaved, lambda: mlx(resaved), "rope-theta")
