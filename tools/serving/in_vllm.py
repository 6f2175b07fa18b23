"""Builds each checkpoint's model with vLLM's own code, and loads its weights.

The tensors are on the CPU, and vLLM is told that it has an H100. Its compiled kernels are replaced,
as none is called.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from serving.loading import Misread, check_amplitude, fill, serve

COMPILED = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn",
    "vllm.compilation.passes.pass_manager",
    "vllm.model_executor.layers.mamba.ops.ssd_chunk_scan",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
)
# What the compiled code answers on an H100.
SUPPORTS = {
    "cutlass_scaled_mm_supports_fp8": True,
    "cutlass_scaled_mm_supports_block_fp8": True,
    "cutlass_group_gemm_supported": True,
    "cutlass_scaled_mm_supports_fp4": False,
}
# Kernels that layers look up as they are built.
FUSED = (
    "silu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "static_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "dynamic_per_token_scaled_fp8_quant",
    "per_token_group_fp8_quant",
)


def attention_backend(_: Any, attn_selector_config: Any, **_others: Any) -> str:
    latent, usual = "mla.triton_mla.TritonMLABackend", "triton_attn.TritonAttentionBackend"
    return f"vllm.v1.attention.backends.{latent if attn_selector_config.use_mla else usual}"


def describe_h100() -> None:
    sys.modules.update({name: MagicMock() for name in COMPILED})
    for name, answer in SUPPORTS.items():
        setattr(torch.ops._C, name, MagicMock(return_value=answer))
    for name in FUSED:
        setattr(torch.ops._C, name, MagicMock())
    # Shared experts run beside the others, on a stream of their own.
    torch.cuda.Stream = torch.cuda.Event = MagicMock

    import vllm.platforms
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    facts = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_total_memory": 80 << 30,
        "num_compute_units": 132,
        "use_custom_op_collectives": False,
    }
    for name, fact in facts.items():
        setattr(NonNvmlCudaPlatform, name, MagicMock(return_value=fact))
    NonNvmlCudaPlatform.get_attn_backend_cls = MagicMock(side_effect=attention_backend)
    NonNvmlCudaPlatform.device_type = "cpu"
    vllm.platforms.current_platform = NonNvmlCudaPlatform()

    from humming.device import current_device

    current_device._value = MagicMock(sm_version=90, sm_major=9, sm_minor=0, is_ppu=False)


def load(folder: Path) -> None:
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=settings, device_config=DeviceConfig("cpu"))
    with set_default_torch_dtype(settings.dtype), set_current_vllm_config(config):
        model = initialize_model(config)
        fill(model, folder)
    check_amplitude(model, folder)
    for layer in model.modules():
        key = getattr(getattr(layer, "quant_method", None), "activation_quant_key", None)
        block = getattr(layer, "weight_block_size", None)
        if key and block and key.scale.group_shape.col != block[1]:
            raise Misread(f"it has inputs in groups of {key.scale.group_shape} for blocks {block}")


def main() -> None:
    describe_h100()
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import (
        get_tp_group,
        init_distributed_environment,
        initialize_model_parallel,
    )
    from vllm.model_executor.models import registry

    # vLLM inspects a model's class in a new process, which would not know of the H100.
    registry._run_in_subprocess = lambda inspect: inspect()
    with tempfile.TemporaryDirectory() as scratch:
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            initialize_model_parallel(1, 1)
        get_tp_group().device = torch.device("cpu")
        serve(load)


if __name__ == "__main__":
    main()
