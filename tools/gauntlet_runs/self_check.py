"""Checks the gauntlet's engine against transformers, and its packing against the real readers."""

from collections.abc import Iterator

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from gauntlet_runs import codes
from gauntlet_runs.cases import in_gguf_order
from gauntlet_runs.engine import IDS, Engine
from gauntlet_runs.library import FIRST_TOKEN, REAL, TRAITS, Library
from gauntlet_runs.rounding import EXACT
from gauntlet_runs.truth import error
from oracle import awq, gptq, trace_hf
from oracle.folder import Checkpoint

TOKENS, DECODE = 30, 4
# Two f32 engines sum in different orders, and thirty layers add that up. A mistake is far larger.
F32_DRIFT = 1e-4
# Folded weights are rounded to bf16 again, which moves the logits of a few layers this little.
FOLDING_DRIFT = 0.03
# Readers may multiply the same factors in another order.
DECODING = 1e-6


def engines(library: Library, seed: int) -> Iterator[tuple[str, float, float]]:
    for name in TRAITS:
        if name == REAL and not library.smollm2:
            continue
        model = library.get(name, seed=seed)
        rest = np.random.default_rng(0).integers(3, model.config["vocab_size"], TOKENS - 1)
        ids, scratch = [FIRST_TOKEN, *rest.tolist()], library.root / "transformers.safetensors"
        theirs = trace_hf.trace(trace_hf.load(model.folder, "f32", "eager"), ids, scratch, DECODE)
        scratch.unlink()
        ours = Engine(model, EXACT, TOKENS - DECODE).run(ids)
        worst = max(error(ours[stage], theirs[stage]) for stage in ours if stage != IDS)
        yield f"{name} against transformers", worst, F32_DRIFT
        if name in ("llama", "gemma3"):
            folded = Engine(library.get(name, "folded", seed), EXACT, TOKENS - DECODE).run(ids)
            yield f"{name} folded", error(folded["lm_head"], ours["lm_head"]), FOLDING_DRIFT
        if name == "llama":
            engine = Engine(model.copy(), EXACT, TOKENS - DECODE)
            in_gguf_order(engine)
            logits = engine.run(ids)["lm_head"]
            yield f"{name} in GGUF's order", error(logits, ours["lm_head"]), F32_DRIFT


def read_back(format: str, group: int, stored: dict[str, Tensor]) -> Tensor:
    config = codes.quantization_config(format, group)
    if format in ("awq", "gptq"):
        arrays = {f"m.{part}": tensor.contiguous().numpy() for part, tensor in stored.items()}
        checkpoint = Checkpoint({"quantization_config": config}, arrays)
        decoded = awq.decode(arrays) if format == "awq" else gptq.decode(checkpoint)
        return torch.tensor(decoded["m.weight"])
    if format == "fp8":
        weight = stored["weight"].float()
        scales = torch.kron(stored["weight_scale_inv"], torch.ones(group, group))
        return weight * scales[: weight.shape[0], : weight.shape[1]]
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    wide = {part: t.float() if part.endswith("_scale") else t for part, t in stored.items()}
    codec = BaseCompressor.get_value_from_registry(scheme.format)
    return codec.decompress(wide, scheme)["weight"]


def packings(library: Library, seed: int) -> Iterator[tuple[str, float, float]]:
    for format in codes.FORMATS:
        weight = library.get("qwen3", format, seed).weights["model.layers.0.mlp.down_proj.weight"]
        theirs = read_back(format, library.group("qwen3", format), codes.stored(weight))
        ours = weight.decoded.to(theirs.dtype)
        limit = max(DECODING, torch.finfo(theirs.dtype).eps)
        yield f"{format} against its reader", error(ours, theirs), limit


def passes(library: Library, seed: int) -> bool:
    verdicts = []
    for checks in (engines, packings):
        for name, found, limit in checks(library, seed):
            verdicts.append(found <= limit)
            print(f"{'ok' if verdicts[-1] else 'FAILED'}: {name}: {found:.2g}, limit {limit:.2g}")
    return all(verdicts)
