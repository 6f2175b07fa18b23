"""What is made, how, and what bloomery must say of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from real_model.healthy import traces
from real_model.healthy.fine_tune import fine_tune
from real_model.healthy.llm_compressor import chats, maker, prose, rotate
from real_model.healthy.other_quantizers import auto_round, k_quant

# The two models that are given, not made.
SMOLLM2, GPT2 = "SmolLM2", "GPT-2"
REFERENCE = "reference.safetensors"
GPT2_REFERENCE = "gpt2-reference.safetensors"
# Learning rates. The light one changes most weights by a tenth of what rounding to FP8 does.
LORAS = {"lora": 1e-3, "lora-light": 2e-4}
LONG_TRACE = "long-bf16.safetensors"
# A first token has one huge activation, so its rounding does not average out, and varies by token.
ONE_TOKEN_TRACES = {
    f"token-{token}-{dtype}.safetensors": (token, dtype)
    for token in range(100, 2000, 200)
    for dtype in ("bf16", "f16")
}
K_QUANTS = ("Q4_K_M", "Q3_K_M")
FOLDED = {"awq-folded": "awq-w4a16-asym", "smoothquant-folded": "smoothquant-w8a8"}
ROTATED = ("spinquant", "spinquant-w4a16", "spinquant-uncentered", "spinquant-uncentered-w4a16")
PLAIN = (
    "auto-round-w4",
    "gptq-chat-w4a16-asym",
    "fp8-cache",
    "awq-w4a16-asym",
    "smoothquant-w8a8",
    *FOLDED,
    "gptq-w4a16",
    "fp8-dynamic",
    "nvfp4a16",
    *(f"{name}.gguf" for name in K_QUANTS),
)


@dataclass(frozen=True)
class Output:
    make: Callable[[Path, Path], None]
    source: str = SMOLLM2


@dataclass(frozen=True)
class Expectation:
    """`diff reference engine`, or `inspect engine` where there is no reference."""

    reference: str | None
    engine: str
    passes: bool = True
    # An id that the report must list under `healthy`.
    healthy: str | None = None
    # If given, no other cause may be confirmed.
    cause: str | None = None

    def names(self) -> list[str]:
        return [self.reference, self.engine] if self.reference else [self.engine]


def outputs(bloomery: Path | None, llama_cpp: Path | None) -> dict[str, Output]:
    """Each comes after its source. The k-quants need both programs."""
    made = {
        "auto-round-w4": Output(auto_round),
        "gptq-chat-w4a16-asym": Output(maker("W4A16_ASYM", "gptq", chats)),
        REFERENCE: Output(traces.reference_trace),
        "spinquant": Output(partial(rotate, centered=True)),
        "spinquant-w4a16": Output(maker("W4A16"), "spinquant"),
        "spinquant-uncentered": Output(partial(rotate, centered=False)),
        "spinquant-uncentered-w4a16": Output(maker("W4A16"), "spinquant-uncentered"),
        "fp8-dynamic": Output(maker("FP8_DYNAMIC")),
        "fp8-cache": Output(maker("FP8", samples=prose, fp8_cache=True)),
        "fp8-cache-uncalibrated": Output(maker("FP8_DYNAMIC", fp8_cache=True)),
        "awq-w4a16-asym": Output(maker("W4A16_ASYM", "awq", prose, folded="awq-folded")),
        "smoothquant-w8a8": Output(
            maker("W8A8", "smoothquant", prose, folded="smoothquant-folded")
        ),
        "gptq-w4a16": Output(maker("W4A16", "gptq", prose)),
        "nvfp4a16": Output(maker("NVFP4A16")),
    }
    for name, learning_rate in LORAS.items():
        made[name] = Output(partial(fine_tune, learning_rate))
        made[f"{name}-chat.safetensors"] = Output(traces.chat_trace, name)
        made[f"{name}-fp8-dynamic"] = Output(maker("FP8_DYNAMIC"), name)
    if bloomery and llama_cpp:
        for name in K_QUANTS:
            made[f"{name}.gguf"] = Output(partial(k_quant, name, bloomery, llama_cpp))
    made[LONG_TRACE] = Output(traces.long_trace)
    for name, run in ONE_TOKEN_TRACES.items():
        made[name] = Output(partial(traces.one_token_trace, *run))
    made[GPT2_REFERENCE] = Output(traces.reference_trace, GPT2)
    made["gpt2-auto-round-w4"] = Output(auto_round, GPT2)
    return made


def expectations() -> Iterator[Expectation]:
    for reference in (REFERENCE, SMOLLM2):
        yield from (Expectation(reference, name) for name in PLAIN)
        yield Expectation(reference, "fp8-cache-uncalibrated", passes=False)
    yield from (Expectation(SMOLLM2, name, healthy="rotation") for name in ROTATED)
    for name in LORAS:
        for reference in (f"{name}-chat.safetensors", name):
            yield Expectation(reference, "fp8-dynamic", passes=False, cause="low-rank-update")
            yield Expectation(reference, f"{name}-fp8-dynamic")
    yield Expectation(None, "fp8-cache")
    yield Expectation(None, "fp8-cache-uncalibrated", passes=False)
    yield from (Expectation(SMOLLM2, name) for name in (LONG_TRACE, *ONE_TOKEN_TRACES))
    for reference in (GPT2_REFERENCE, GPT2):
        yield Expectation(reference, "gpt2-auto-round-w4")
