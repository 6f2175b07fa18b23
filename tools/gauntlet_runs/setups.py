"""The healthy ways to run a model in the `serving` suite."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from gauntlet_runs.arithmetic import LARGEST, PLAIN, Arithmetic, CacheFormat
from gauntlet_runs.calibration import cached_rows
from gauntlet_runs.codes import FORMATS, INTEGER_FORMATS, W8A8_FORMATS
from gauntlet_runs.engine import Engine
from gauntlet_runs.library import FLOAT
from gauntlet_runs.rotation import ROTATIONS

# Draws an arithmetic for a plain engine and its ids, and describes it.
Drawn = tuple[Arithmetic, str]
Draw = Callable[[Random, Engine, list[int]], Drawn]
WITH_LOGITS = ("full", "hooks", "hidden")


def plain(_rng: Random, _engine: Engine, _ids: list[int]) -> Drawn:
    return PLAIN, ""


def products(types: tuple[str, ...], rng: Random, _engine: Engine, _ids: list[int]) -> Drawn:
    type, attention = rng.choice(types), rng.random() < 0.5
    where = "projections and attention" if attention else "projections"
    return Arithmetic(operands=type, attention_operands=attention), f"{type} operands in {where}"


def f16_sums(rng: Random, _engine: Engine, _ids: list[int]) -> Drawn:
    step = rng.choice((8, 16, 32, 64))
    return Arithmetic(f16_sum_every=step), f"sums are rounded to f16 every {step} inputs"


def cache(
    types: tuple[str, ...], scalings: tuple[str, ...], rng: Random, engine: Engine, ids: list[int]
) -> Drawn:
    type = rng.choice(types)
    # Integers with a scale of 1 would be a fault.
    scaling = rng.choice([s for s in scalings if (type, s) != ("int8", "unit")])
    caches = [CacheFormat(type, {"k": 1.0, "v": 1.0} if scaling == "unit" else None)]
    caches *= engine.model.depth
    if scaling == "calibrated":
        # A calibration set is larger than one prompt, so it reaches somewhat further.
        per_peak = rng.uniform(1.1, 1.6) / LARGEST[type]
        caches = [
            CacheFormat(type, {which: float(x.abs().max()) * per_peak for which, x in kv.items()})
            for kv in cached_rows(engine, ids)
        ]
    prompt = "reads" if engine.rounding.prefill_reads_cache else "bypasses"
    return Arithmetic(caches=caches), f"an {type} cache, {scaling} scales; the prompt {prompt} it"


def stated_activations(_rng: Random, engine: Engine, _ids: list[int]) -> Drawn:
    config = engine.model.config["quantization_config"]
    if config["quant_method"] == "fp8":
        block = config["weight_block_size"][1]
        return Arithmetic(activations="e4m3", activation_block=block), f"e4m3 in blocks of {block}"
    inputs = config["config_groups"]["group_0"]["input_activations"]
    type = "int8" if inputs["type"] == "int" else "e4m3"
    return Arithmetic(activations=type), f"{type} with a scale per {inputs['strategy']}"


def int8_activations(rng: Random, _engine: Engine, _ids: list[int]) -> Drawn:
    block = rng.choice((None, 32))
    detail = f"int8 in blocks of {block}" if block else "int8 with a scale per token"
    return Arithmetic(activations="int8", activation_block=block), detail


def bf16_stage(rng: Random, engine: Engine, _ids: list[int]) -> Drawn:
    first, depth = "model.layers.0", engine.model.depth
    stages = [s for s in engine.taps("full") if s.startswith(first) and not s.endswith("_cache")]
    within = rng.choice(stages).removeprefix(first)
    layers = range(depth) if rng.random() < 0.5 else [rng.randrange(depth)]
    names = [f"model.layers.{n}{within}" for n in layers]
    where = f"model.layers.N{within}" if len(names) > 1 else names[0]
    return Arithmetic(bf16_stages=names, stored_as_bf16=rng.random() < 0.5), f"{where} is bf16"


def padded(rng: Random, engine: Engine, _ids: list[int]) -> Drawn:
    count = -engine.model.config["vocab_size"] % rng.choice((64, 128, 256)) or 64
    value = rng.choice(("-inf", "-1e4", "-1e9", "-3.4e38", "0"))
    return Arithmetic(padding=count, padding_value=value), f"{count} more logits, all {value}"


def log_probabilities(rng: Random, engine: Engine, _ids: list[int]) -> Drawn:
    type = rng.choice(("f32", "f32", engine.rounding.dtype))
    return Arithmetic(log_probabilities=type), f"log-probabilities in {type}"


@dataclass(frozen=True)
class Setup:
    # The id that the report should list under `healthy`.
    healthy: str | None
    draw: Draw = plain
    dtypes: tuple[str, ...] = ("bf16", "f16")
    # Without any, a checkpoint is mostly float, and may be in any format.
    forms: tuple[str, ...] = ()
    taps: tuple[str, ...] = ("full", "full", "full", "hooks", "hooks", "hidden", "layers")
    # What `--assume` declares in place of the engine's checkpoint.
    assume: str | None = None


F32, ANY = ("f32",), ("bf16", "f16", "f32")
SCALINGS = ("unit", "calibrated", "per-token-per-head")
ROTATED = (*ROTATIONS, "rotated-both+int4", "rotated-stream+fp8", "rotated-heads+awq")
HEALTHY = {
    "tf32-products": Setup("tf32-products", partial(products, ("tf32", "truncated tf32")), F32),
    # f16 and TF32 keep the same bits, so no trace tells them apart.
    "f16-products": Setup("tf32-products", partial(products, ("f16",)), F32),
    "bf16-products": Setup("bf16-products", partial(products, ("bf16",)), F32),
    "f16-accumulation": Setup("f16-accumulation", f16_sums, ("f16",)),
    "fp8-cache": Setup("quantized-cache", partial(cache, ("e4m3", "e4m3", "e5m2"), SCALINGS)),
    "int8-cache": Setup("quantized-cache", partial(cache, ("int8",), SCALINGS)),
    "quantized-activations": Setup(
        "quantized-activations", stated_activations, forms=("fp8", *W8A8_FORMATS)
    ),
    "int8-activations": Setup("int8-activations", int8_activations, ANY, INTEGER_FORMATS),
    "mixed-precision": Setup("mixed-precision", bf16_stage, ("f32", "f16")),
    "padded-vocabulary": Setup("padded-vocabulary", padded, ANY, taps=WITH_LOGITS),
    "log-probabilities": Setup("log-probabilities", log_probabilities, ANY, taps=WITH_LOGITS),
    "rotation": Setup("rotation", forms=ROTATED),
    "assumed-int4": Setup("quantization", forms=INTEGER_FORMATS, assume="weights=int4"),
    "assumed-fp8": Setup("quantization", forms=("fp8", "fp8-token"), assume="weights=fp8"),
}
# These are only what some fault is planted in.
SETUPS = HEALTHY | {
    "plain": Setup(None),
    "calibrated-cache": Setup("quantized-cache", partial(cache, tuple(LARGEST), ("calibrated",))),
    "unit-e4m3-cache": Setup("quantized-cache", partial(cache, ("e4m3",), ("unit",))),
    "static-activations": replace(HEALTHY["quantized-activations"], forms=("fp8-static",)),
    "bf16-stage-in-f32": Setup("mixed-precision", bf16_stage, F32, (FLOAT,), ("full", "hooks")),
}
USUAL_FORMS = (FLOAT,) * 3 * len(FORMATS) + FORMATS
