"""Runs vLLM's own model code on the CPU: its fused and sharded layers, its loader and its head.

    with_vllm.py MODEL IDS RANKS

vLLM's makers publish no CPU build, so its attention kernel and its scheduler are stood in for.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from serving.in_vllm import describe_h100

DECODE_STEPS = 3
GLOO = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


def attend(layer: Any, q: Any, k: Any, v: Any) -> Any:
    """Takes and gives `[tokens, heads * head_size]`, as vLLM's `Attention` does."""
    q, k, v = (x.view(len(x), -1, layer.head_size).transpose(0, 1) for x in (q, k, v))
    past = vars(layer).setdefault("past", [])
    past.append((k, v))
    keys, values = (torch.cat(half, 1) for half in zip(*past, strict=True))
    mixed = torch.nn.functional.scaled_dot_product_attention(
        q, keys, values, is_causal=len(past) == 1, scale=layer.impl.scale, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


def run(rank: int, ranks: int, folder: Path, ids: list[int], store: str) -> None:
    describe_h100()
    from vllm import distributed
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    registry._run_in_subprocess = lambda inspect: inspect()
    Attention.forward = attend
    type(current_platform).get_device_communicator_cls = lambda _: GLOO
    settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=settings, device_config=DeviceConfig("cpu"))
    config.compilation_config.custom_ops = ["none"]
    with set_default_torch_dtype(settings.dtype), set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, store, rank, "gloo")
        distributed.initialize_model_parallel(ranks, 1)
        model = initialize_model(config)
        model.load_weights(iter(load_file(folder / "model.safetensors").items()))
        model.model.embed_tokens.use_fused_embedding = False
        tokens, start = torch.tensor(ids), 0
        for _ in range(1 + DECODE_STEPS):
            hidden = model(input_ids=tokens, positions=start + torch.arange(len(tokens)))
            start += len(tokens)
            tokens = model.compute_logits(hidden[-1:]).argmax(-1)


if __name__ == "__main__":
    prompt, count = [int(token) for token in sys.argv[2].split(",")], int(sys.argv[3])
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (count, Path(sys.argv[1]), prompt, f"file://{scratch}/store")
        torch.multiprocessing.spawn(run, arguments, nprocs=count)
