"""Checks the gauntlet's engine against transformers, and its packing against the real readers."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from gauntlet_runs import codes
from gauntlet_runs.cases import in_gguf_order
from gauntlet_runs.engine import IDS, Engine
from gauntlet_runs.library import FIRST_TOKEN, GPT2, REAL, SEEDED_GPT2, TRAITS, Library
from gauntlet_runs.rotation import ROTATIONS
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


def hooked(model: torch.nn.Module, ids: list[int]) -> dict[str, Tensor]:
    """Each module's output, from one pass."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: object, _args: object, out: Tensor) -> None:
        outputs[name] = (out if torch.is_tensor(out) else out[0])[0].clone()

    for name, module in model.named_modules():
        module.register_forward_hook(partial(keep, name))
    with torch.no_grad():
        model(torch.tensor([ids]))
    return outputs


def engines(library: Library, seed: int) -> Iterator[tuple[str, float, float]]:
    for name in (*TRAITS, SEEDED_GPT2, GPT2):
        if (name == REAL and not library.smollm2) or (name == GPT2 and not library.gpt2):
            continue
        model = library.get(name, seed=seed)
        rest = np.random.default_rng(0).integers(3, model.config["vocab_size"], TOKENS - 1)
        ids, scratch = [FIRST_TOKEN, *rest.tolist()], library.root / "transformers.safetensors"
        module = trace_hf.load(model.folder, "f32", "eager")
        theirs = hooked(module, ids) if model.gpt2 else trace_hf.trace(module, ids, scratch, DECODE)
        scratch.unlink(missing_ok=True)
        engine = Engine(model, EXACT, TOKENS - DECODE)
        ours = engine.run(ids, engine.taps("hooks" if model.gpt2 else "full"))
        worst = max(error(ours[s], theirs[model.stage_name(s)]) for s in ours if s != IDS)
        yield f"{name} against transformers", worst, F32_DRIFT
        if name in ("llama", "gemma3"):
            folded = Engine(library.get(name, "folded", seed), EXACT, TOKENS - DECODE).run(ids)
            yield f"{name} folded", error(folded["lm_head"], ours["lm_head"]), FOLDING_DRIFT
        for form in ROTATIONS if name in ("llama", "moe") else ():
            # A router's choice may flip when its weights are rounded again.
            if (other := library.get(name, form, seed)).dtype == torch.float32 or name == "llama":
                logits = Engine(other, EXACT, TOKENS - DECODE).run(ids)["lm_head"]
                limit = F32_DRIFT if other.dtype == torch.float32 else FOLDING_DRIFT
                yield f"{name} {form}", error(logits, ours["lm_head"]), limit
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
    for format in (*codes.FORMATS, *codes.W8A8_FORMATS):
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
