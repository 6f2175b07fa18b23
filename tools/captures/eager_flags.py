"""Exits 1 unless a capture's hook makes the real arguments of vLLM and SGLang eager."""

import os
import sys
import tempfile


def main() -> int:
    from sglang.srt import server_args
    from vllm.engine import arg_utils

    from bloomery._capture import in_servers

    in_servers.install(arg_utils)
    in_servers.install(server_args)
    sglang = server_args.ServerArgs(model_path="dummy", device="cpu")
    sglang.resolve_once()
    flags = {"vLLM": arg_utils.EngineArgs().enforce_eager, "SGLang": sglang.disable_cuda_graph}
    print(f"eager under a capture: {flags}")
    return 0 if all(flags.values()) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BLOOMERY_CAPTURE"]:
        sys.exit(main())
