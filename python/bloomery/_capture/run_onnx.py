"""Runs an ONNX file in onnxruntime, for a capture: `python -m ... FILE IDS`.

If the graph takes a KV cache, the last few tokens are decoded one at a time.
"""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

DECODE_STEPS = 4
TYPES = {"float": "float32", "double": "float64"}


def empty_cache(own: Any, dtype: str, head_dim: int | None) -> Any:
    """Of `[batch, heads, tokens, head_dim]`, the first and the third are free."""
    import numpy as np

    heads, width = own.shape[1], own.shape[3] if isinstance(own.shape[3], int) else head_dim
    if not isinstance(heads, int) or width is None:
        raise SystemExit(f"the shape of `{own.name}` is not stated: {own.shape}")
    return np.zeros((1, heads, 0, width), dtype)


def main(path: str, ids: list[int], head_dim: int | None) -> None:
    needed = ("numpy", "onnx", "onnxruntime")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise SystemExit(f"run `{sys.executable} -m pip install {' '.join(missing)}`")
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs, names = session.get_inputs(), [own.name for own in session.get_outputs()]
    caches = [own.name for own in inputs if "past" in own.name and len(own.shape) == 4]
    presents = [name for name in names if name.startswith("present")]
    if isinstance(fixed := inputs[0].shape[-1], int) and len(inputs[0].shape) == 2:
        ids = (ids * fixed)[:fixed]
    decoded = min(DECODE_STEPS, len(ids) // 2) if caches and len(caches) == len(presents) else 0
    past: dict[str, Any] = {}
    start = 0
    for end in range(len(ids) - decoded, len(ids) + 1):
        known = {
            "input_ids": [ids[start:end]],
            "attention_mask": [[1] * end],
            "position_ids": [range(start, end)],
            "token_type_ids": [[0] * (end - start)],
            "use_cache_branch": [start > 0],
        }
        feed = {}
        for own in inputs:
            dtype = own.type.removeprefix("tensor(").removesuffix(")")
            dtype = TYPES.get(dtype, dtype)
            if own.name in caches:
                feed[own.name] = past[own.name] if past else empty_cache(own, dtype, head_dim)
            elif own.name in known or (own is inputs[0] and "int" in dtype):
                feed[own.name] = np.array(known.get(own.name, known["input_ids"]), dtype)
            else:
                advice = "run it from a script, as `bloomery diff MODEL -- python SCRIPT`"
                raise SystemExit(f"bloomery cannot make up its input `{own.name}`: {advice}")
        found = dict(zip(names, session.run(names, feed), strict=True))
        past = {cache: found[present] for cache, present in zip(caches, presents, strict=False)}
        start = end


if __name__ == "__main__":
    main(sys.argv[1], [int(token) for token in sys.argv[2].split(",")], int(sys.argv[3]) or None)
