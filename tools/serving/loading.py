"""What it means for an engine to load a checkpoint.

An engine may skip a tensor that it does not expect, or leave a parameter empty, and start all the
same. So the copies that it makes are watched.
"""

import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

# Symmetric GPTQ without act-order needs neither, and an engine may ignore the scales of a cache
# that it keeps in floats. `weight_shape` repeats the config, and vLLM drops experts' unfilled
# biases.
OPTIONAL = (
    *("g_idx", "g_idx_sort_indices", "qzeros", "weight_shape", "w13_bias", "w2_bias"),
    *(f"{part}_{kind}" for part in ("q", "k", "v", "prob") for kind in ("scale", "zero_point")),
)
WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Misread(Exception):
    """The engine raised no error, but does not hold the checkpoint's model."""


class Copies(TorchDispatchMode):  # type: ignore[misc]
    """Follows each stored tensor through the operations that read it, into the parameters."""

    def __init__(self, stored: dict[str, Any], model: Any) -> None:
        super().__init__()
        self.origins = {address(tensor): {name} for name, tensor in stored.items()}
        held = (*model.named_parameters(), *model.named_buffers())
        self.parameters = {address(p): name for name, p in held}
        self.filled: dict[str, set[str]] = {}
        self.cast: list[str] = []
        # No address is used twice while its tensor lives.
        self.alive: list[Any] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        flat = [a for arg in args for a in (arg if isinstance(arg, list | tuple) else [arg])]
        read = [a for a in flat if torch.is_tensor(a) and address(a) in self.origins]
        if not read or not torch.is_tensor(result):
            return result
        names = set().union(*(self.origins[address(tensor)] for tensor in read))
        if address(result) not in self.parameters:
            self.origins.setdefault(address(result), names)
            self.alive.append(result)
            return result
        self.filled.setdefault(self.parameters[address(result)], set()).update(names)
        if len({tensor.dtype in WIDE_FLOATS for tensor in (read[0], result)}) > 1:
            self.cast += [name for name in names if name.endswith("weight")]
        return result


def address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def is_weight_only_fp4(stored: dict[str, Any]) -> bool:
    endings = {name.rsplit(".", 1)[1] for name in stored}
    has_inputs = any(ending.startswith("input_") for ending in endings)
    return bool(endings & {"weight_scale_2", "weight_global_scale"}) and not has_inputs


def fill(model: Any, folder: Path) -> None:
    """Hands the tensors of `folder` to an engine's model."""
    stored = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    with Copies(stored, model) as copies:
        model.load_weights(iter(stored.items()))
    used = set().union(*copies.filled.values())
    # Weight-only NVFP4 has placeholders for the scales of its inputs.
    spare = ("input_scale", "input_global_scale") if is_weight_only_fp4(stored) else ()
    wanted = {n for n, p in model.named_parameters() if p.numel() and not n.endswith(spare)}
    problems = {
        "confuses codes with floats in": set(copies.cast),
        "skips": stored.keys() - used,
        "leaves empty": wanted - copies.filled.keys(),
    }
    for problem, names in problems.items():
        needed = sorted(n for n in names if not n.endswith(OPTIONAL))
        if needed:
            raise Misread(f"it {problem} {needed[0]} and {len(needed) - 1} more")


def check_amplitude(model: Any, folder: Path) -> None:
    """The engine must scale rope's cosines by the `attention_factor` that transformers reads."""
    rope = json.loads((folder / "config.json").read_text()).get("rope_scaling") or {}
    if stated := rope.get("attention_factor"):
        name = "mscale" if rope.get("rope_type") == "yarn" else "long_mscale"
        found = {float(getattr(m, name)) for m in model.modules() if hasattr(m, name)}
        if {round(value / stated, 6) for value in found} != {1}:
            raise Misread(f"its attention factor is {found}, not {stated}")


def serve(load: Callable[[Path], None]) -> None:
    """Loads the folders that the arguments name after the first, and writes to the first why each
    one failed, or null."""
    verdicts: dict[str, str | None] = {}
    for folder in sys.argv[2:]:
        try:
            load(Path(folder))
            verdicts[folder] = None
        except Exception as error:
            print(folder, traceback.format_exc())
            verdicts[folder] = " ".join(f"{type(error).__name__}: {error}".split())
    Path(sys.argv[1]).write_text(json.dumps(verdicts))
