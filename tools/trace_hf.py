#!/usr/bin/env python3
"""Write a bloomery trace of a transformers causal language model.

    python trace_hf.py HuggingFaceTB/SmolLM2-135M-Instruct ref.safetensors --prompt "Monday,"
    bloomery diff ref.safetensors ENGINE

Stages keep the model's own module paths and dtype. One that cannot be tapped is left out and
named on stderr. This file stands alone: it needs torch, transformers and safetensors.
"""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DEFAULT_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back home."

# What a Llama layer yields. Other families are reported against this list.
LAYER_STAGES = (
    "input_layernorm",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.q_rope",
    "self_attn.k_rope",
    "self_attn.k_cache",
    "self_attn.v_cache",
    "self_attn.o_proj.input",
    "self_attn.o_proj",
    "post_attention_layernorm.input",
    "post_attention_layernorm",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj.input",
    "mlp.down_proj",
    "mlp",
)
# No module outputs what these take in. The last three are InternLM2's names.
INPUT_TAPS = {
    "o_proj",
    "down_proj",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "wo",
    "w2",
    "ffn_norm",
}
ATTENTION_NAMES = {"self_attn", "attention", "attn"}
MLP_NAMES = {"mlp", "feed_forward", "block_sparse_moe"}


class TraceError(Exception):
    """The request cannot be traced; the message says why."""


class Recorder:
    """Collects each stage's rows over one or more forward passes."""

    def __init__(self) -> None:
        self.passes: list[int] = []
        self.rows: dict[str, list[Tensor | None]] = {}
        self.attention: tuple[str, Module] | None = None

    def add(self, name: str, value: object, token_axis: int = 1) -> None:
        self.rows.setdefault(name, []).append(as_rows(value, self.passes[-1], token_axis))

    def stages(self) -> dict[str, Tensor]:
        """The stages seen exactly once in every pass, as [T, width]."""
        return {
            name: torch.cat(rows)
            for name, rows in self.rows.items()
            if len(rows) == len(self.passes) and all(part is not None for part in rows)
        }


def as_rows(value: Any, tokens: int, token_axis: int) -> Tensor | None:
    """Copies an activation to [tokens, width], or gives None if it has no row per token."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    if value.ndim == 2:  # MoE blocks fold the batch axis away.
        value = value[None]
    if value.ndim < 3 or value.shape[0] != 1 or value.shape[token_axis] != tokens:
        return None
    rows = value[0].movedim(token_axis - 1, 0).reshape(tokens, -1)
    return rows.to("cpu", copy=True).contiguous()


def token_axis_of(value: Any, tokens: int) -> int:
    """Tells [1, T, H, d] from [1, H, T, d] for a view of a projection's output."""
    if not isinstance(value, Tensor) or value.ndim != 4 or value.shape[2] != tokens:
        return 1
    if value.shape[1] != tokens:
        return 2
    # As many tokens as heads: the projection wrote tokens outermost.
    return 1 if value.stride(1) >= value.stride(2) else 2


def tap_module(recorder: Recorder, undo: ExitStack, name: str, module: Module) -> None:
    def before(_module: Module, args: tuple[Any, ...]) -> None:
        recorder.add(f"{name}.input", args[0] if args else None)

    def after(_module: Module, args: tuple[Any, ...], output: Any) -> None:
        axis = token_axis_of(args[0] if args else None, recorder.passes[-1])
        recorder.add(name, output[0] if isinstance(output, tuple | list) else output, axis)

    if name.rpartition(".")[2] in INPUT_TAPS:
        undo.enter_context(module.register_forward_pre_hook(before))
    undo.enter_context(module.register_forward_hook(after))


def tap_rope(recorder: Recorder, undo: ExitStack, attentions: dict[str, Module]) -> None:
    """Rope is a function and takes no hook, so it is wrapped where the model's code finds it."""

    def wrap(rope: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(rope.forward if isinstance(rope, Module) else rope)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            rotated = rope(*args, **kwargs)
            if recorder.attention is None or not isinstance(rotated, tuple) or len(rotated) != 2:
                return rotated
            name, attention = recorder.attention
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            axis = 1 if call.arguments.get("unsqueeze_dim") == 2 else 2
            for stage, value in zip(("q_rope", "k_rope"), rotated, strict=True):
                # Some families pass only the rotary slice of each head, which is not the stage.
                if value.ndim == 4 and value.shape[3] == getattr(attention, "head_dim", None):
                    recorder.add(f"{name}.{stage}", value, axis)
            return rotated

        return tapped

    names = {module: name for name, module in attentions.items()}

    def enter(module: Module, _args: object) -> None:
        recorder.attention = (names[module], module)

    def leave(*_: object) -> None:
        recorder.attention = None

    for module in names:
        undo.enter_context(module.register_forward_pre_hook(enter))
        undo.enter_context(module.register_forward_hook(leave))
    for source in {sys.modules[type(module).__module__] for module in names}:
        if rope := getattr(source, "apply_rotary_pos_emb", None):
            undo.enter_context(mock.patch.object(source, "apply_rotary_pos_emb", wrap(rope)))


def find_layers(model: Module) -> str:
    """The path of the list of decoder layers."""
    count = model.config.get_text_config().num_hidden_layers
    inside = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return str(name)
    raise TraceError(f"{type(model).__name__} has no list of {count} decoder layers")


def tap_model(recorder: Recorder, undo: ExitStack, model: Module, layers: str) -> list[str | None]:
    """Installs every tap, and returns the path of each layer's attention module."""
    decoder = layers.rpartition(".")[0]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    attentions: dict[str, Module] = {}
    by_layer: list[str | None] = [None] * len(model.get_submodule(layers))
    for name, module in model.named_modules():
        parent = name.rpartition(".")[0]
        has_weights = next(module.parameters(recurse=False), None) is not None
        in_layer = re.fullmatch(rf"{re.escape(layers)}\.(\d+)\.(.+)", name)
        if in_layer is None:
            wanted = module in ends or parent == layers or (parent == decoder and has_weights)
        elif in_layer[2] in ATTENTION_NAMES:
            attentions[name] = module
            by_layer[int(in_layer[1])] = name
            wanted = False
        else:
            # An expert sees only the tokens routed to it.
            routed = "experts" in in_layer[2].split(".")
            wanted = in_layer[2] in MLP_NAMES or (has_weights and not routed)
        if wanted:
            tap_module(recorder, undo, name, module)
    tap_rope(recorder, undo, attentions)
    return by_layer


def whole_cache(model: Module) -> Any:
    """A cache that evicts nothing, or None where the model's own already keeps every token.

    A sliding-window cache drops the rows we want to read back. The mask still applies the window.
    """
    cache = transformers.DynamicCache(config=model.config)
    kinds = transformers.cache_utils
    sliding = [type(layer) is kinds.DynamicSlidingWindowLayer for layer in cache.layers]
    if not any(sliding):
        return None
    cache.layers = [
        kinds.DynamicLayer() if slides else layer
        for layer, slides in zip(cache.layers, sliding, strict=True)
    ]
    return cache


def read_cache(cache: Any, attentions: Sequence[str | None], tokens: int) -> dict[str, Tensor]:
    stages = {}
    for name, layer in zip(attentions, getattr(cache, "layers", ()), strict=False):
        for stage, field in (("k_cache", "keys"), ("v_cache", "values")):
            rows = as_rows(getattr(layer, field, None), tokens, token_axis=2)
            if name is not None and rows is not None:
                stages[f"{name}.{stage}"] = rows
    return stages


def report_gaps(stages: dict[str, Tensor], seen: Sequence[str], layers: str, count: int) -> None:
    expected = [f"{layers}.{n}.{stage}" for n in range(count) for stage in LAYER_STAGES]
    missing = [name for name in (*expected, *seen) if name not in stages]
    kinds = dict.fromkeys(re.sub(rf"^{re.escape(layers)}\.\d+\.", "", name) for name in missing)
    if kinds:
        names = ", ".join(kinds)
        print(f"note: nothing to tap under these names, so left out: {names}", file=sys.stderr)


def trace(
    model: Module, ids: Sequence[int], path: str | Path, decode: int = 0
) -> dict[str, Tensor]:
    """Runs `ids` through `model`, writes the trace to `path`, and returns its tensors.

    The last `decode` tokens go one at a time through the KV cache.
    """
    prefill = len(ids) - decode
    vocabulary = model.config.get_text_config().vocab_size
    if not ids:
        raise TraceError("the prompt has no tokens")
    if not 0 < prefill <= len(ids):
        raise TraceError(f"cannot decode {decode} of {len(ids)} tokens: give 0 to {len(ids) - 1}")
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise TraceError(f"id {outside[0]} is outside the vocabulary of {vocabulary}")

    input_ids = torch.tensor(ids, dtype=torch.int64)
    layers = find_layers(model)
    recorder = Recorder()
    cache = whole_cache(model)
    with ExitStack() as undo, torch.no_grad():
        attentions = tap_model(recorder, undo, model, layers)
        for step in input_ids.split([prefill] + [1] * decode):
            if recorder.passes and cache is None:
                raise TraceError(f"{type(model).__name__} returns no KV cache to decode with")
            recorder.passes.append(len(step))
            output = model(step[None].to(model.device), past_key_values=cache, use_cache=True)
            cache = getattr(output, "past_key_values", None)

    stages = recorder.stages() | read_cache(cache, attentions, len(ids))
    report_gaps(stages, list(recorder.rows), layers, len(attentions))
    stages["input_ids"] = input_ids
    producer = (
        f"transformers {transformers.__version__}, {str(model.dtype).removeprefix('torch.')}, "
        f"{model.config._attn_implementation} attention, {model.device.type}"
    )
    save_file(stages, path, {"format": "1", "prefill": str(prefill), "producer": producer})
    return stages


def load(
    name: str | Path,
    dtype: str = "f32",
    attn: str | None = None,
    device: str = "cpu",
    trust_remote_code: bool = False,
) -> Module:
    # Casting afterwards with `.to(dtype)` would round the rope frequencies too.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=DTYPES[dtype], attn_implementation=attn, trust_remote_code=trust_remote_code
    )
    return model.to(device).eval()


def chat_text(tokenizer: Any, prompt: str) -> str:
    turn = [{"role": "user", "content": prompt}]
    return str(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))


def encode(tokenizer: Any, prompt: str, chat: bool = False) -> list[int]:
    # A chat template writes its own special tokens.
    text = chat_text(tokenizer, prompt) if chat else prompt
    return list(tokenizer.encode(text, add_special_tokens=not chat))


def id_list(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face folder or hub id")
    parser.add_argument("out", type=Path, help="the trace to write (.safetensors)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", default=DEFAULT_PROMPT, help="text to tokenize")
    source.add_argument("--ids", type=id_list, help="token ids, such as 1,2,3")
    parser.add_argument("--chat", action="store_true", help="apply the chat template to the prompt")
    parser.add_argument("--dtype", choices=DTYPES, default="f32", help="default: f32")
    parser.add_argument("--attn", choices=("eager", "sdpa"), help="default: transformers' choice")
    parser.add_argument(
        "--decode",
        type=int,
        default=0,
        metavar="N",
        help="feed the last N tokens one at a time through the KV cache",
    )
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    args = parser.parse_args()
    if args.chat and args.ids:
        parser.error("--chat applies to --prompt, not to --ids")
    if not args.out.parent.is_dir():
        parser.error(f"the folder {args.out.parent} does not exist")
    return args


def main() -> int:
    args = parse_arguments()
    try:
        ids = args.ids
        if ids is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                args.model, trust_remote_code=args.trust_remote_code
            )
            ids = encode(tokenizer, args.prompt, args.chat)
        model = load(args.model, args.dtype, args.attn, args.device, args.trust_remote_code)
        stages = trace(model, ids, args.out, args.decode)
    except (TraceError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"wrote {len(stages) - 1} stages of {len(ids)} tokens to {args.out}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
