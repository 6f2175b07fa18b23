"""Write a bloomery trace of a transformers causal language model.

    python tools/trace_hf.py HuggingFaceTB/SmolLM2-135M-Instruct ref.safetensors --prompt "Monday,"
    bloomery diff ref.safetensors ENGINE

Stages keep the model's own module paths and dtype. One that cannot be tapped is left out and
named on stderr. This calls `bloomery.trace`, and needs torch, transformers and safetensors.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import Module

# The checkout's own module, whether or not a wheel is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))
from bloomery import trace as trace

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DEFAULT_PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back home."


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
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"wrote {len(stages) - 1} stages of {len(ids)} tokens to {args.out}", file=sys.stderr)
    return 0
