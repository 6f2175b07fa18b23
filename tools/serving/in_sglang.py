"""Builds each checkpoint's model with SGLang's own code, and loads its weights.

The tensors are on the CPU, and SGLang's quantization code is told that it has an H100. Its compiled
kernels are left out, as none is called.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from serving.loading import check_amplitude, fill, serve


def describe_h100() -> None:
    # SGLang keeps its copy of vLLM's table of number types among its kernels.
    vllm = importlib.util.find_spec("vllm")
    assert vllm and vllm.origin
    name, file = "sgl_kernel.scalar_type", Path(vllm.origin).with_name("scalar_type.py")
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])

    from sglang.srt.layers import quantization
    from sglang.srt.models import transformers as fallback
    from sglang.srt.runtime_context import override_platform

    # It lists this method only on a GPU.
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    sys.modules["vllm._custom_ops"] = MagicMock()
    fallback.get_device = lambda: "cpu"
    torch.cuda.get_device_capability = capability = MagicMock(return_value=(9, 0))
    override_platform(is_sm90=True, device_sm=90, device_capability=(9, 0)).install()
    facts = {"_is_cuda": True, "get_device_capability": capability}
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.srt.layers.quantization"):
            vars(module).update({key: facts[key] for key in facts.keys() & vars(module)})


def load(folder: Path) -> None:
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    model = DefaultModelLoader(LoadConfig()).construct_model(
        model_config=ModelConfig(str(folder), trust_remote_code=False),
        device_config=DeviceConfig("cpu"),
    )
    fill(model, folder)
    check_amplitude(model, folder)
    for layer in model.modules():
        check_marlin(getattr(layer, "scheme", None))


def check_marlin(scheme: Any) -> None:
    """compressed-tensors' integers meet Marlin's limits only as they are repacked, on the GPU."""
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_wNa16 as wna16,
    )

    if type(scheme).__name__ == "CompressedTensorsWNA16MoE":
        marlin_utils.verify_marlin_supported(wna16.scalar_types.uint4b8, scheme.group_size)
    elif isinstance(scheme, wna16.CompressedTensorsWNA16):
        kernel = scheme.kernel_config
        marlin_utils.verify_marlin_supported(
            kernel.weight_type, kernel.group_size, kernel.zero_points
        )
        inputs, outputs = kernel.full_weight_shape
        padded = outputs + -outputs % wna16.MARLIN_TILE_N
        wna16._check_marlin_supports_padded_shape(padded, inputs, inputs, kernel.group_size)


def main() -> None:
    describe_h100()
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", device="cpu")
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    with tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        initialize_model_parallel(backend="gloo")
        serve(load)


if __name__ == "__main__":
    main()
