"""Regenerates or checks the PTX that the kernels crate embeds. It needs no GPU.

pip install -r tools/requirements-ptx.txt
python tools/ptx.py write    # after changing kernels/cuda
python tools/ptx.py check    # the PTX is current, and assembles without spills
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[2] / "kernels"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
NVRTC_VERSION = (12, 1)
TARGETS = ["sm_80", "sm_90", "sm_120"]


def load_nvrtc() -> ctypes.CDLL:
    folder = NVIDIA / "cuda_nvrtc" / "lib"
    builtins = folder / "libnvrtc-builtins.so.{}.{}".format(*NVRTC_VERSION)
    if not builtins.exists():
        sys.exit(
            "error: the pinned NVRTC is missing\n\nhint: pip install -r tools/requirements-ptx.txt"
        )
    # NVRTC opens its builtins by bare name, which works once they are loaded.
    ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def strings(values: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*values)


def compile_module(nvrtc: ctypes.CDLL, module: str) -> str:
    """Compiles a module such as `gemv.f16`: a source, and its activation type."""
    source, dtype = module.split(".")
    headers = sorted((KERNELS / "cuda").glob("*.cuh"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        (KERNELS / "cuda" / f"{source}.cu").read_bytes(),
        f"{source}.cu".encode(),
        len(headers),
        strings([header.read_bytes() for header in headers]),
        strings([header.name.encode() for header in headers]),
    )

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    options = [b"--gpu-architecture=compute_80", b"--std=c++17", f"-DT={dtype}".encode()]
    status = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    log = fetch("ProgramLog").strip()
    if status != 0 or log:
        sys.exit(f"error: NVRTC did not compile {module} cleanly\n{log}")
    ptx = re.sub(r"^\s*// (begin|end) inline asm\n", "", fetch("PTX"), flags=re.MULTILINE)
    # The emulated driver finds its build of the module by this line.
    return f"// module {module}\n{ptx}"


def ptx_path(module: str) -> Path:
    return KERNELS / "ptx" / f"{module}.ptx"


def assemble(module: str, target: str) -> tuple[str, list[str]]:
    """Returns a summary of the registers used, and the problems."""
    ptxas = NVIDIA / "cuda_nvcc" / "bin" / "ptxas"
    command = [str(ptxas), "-v", f"-arch={target}", "-o", os.devnull, str(ptx_path(module))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    pattern = (
        r"properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads\n"
        r".*?Used (\d+) registers"
    )
    kernels = re.findall(pattern, result.stderr)
    if result.returncode != 0 or len(kernels) != ptx_path(module).read_text().count(".entry "):
        return "failed", [f"{module} does not assemble for {target}:\n{result.stderr}"]
    spills = [
        f"{name} in {module} spills {stores} bytes on {target}"
        for name, stores, loads, _ in kernels
        if int(stores) or int(loads)
    ]
    return " ".join(f"{name}={registers}" for name, _, _, registers in sorted(kernels)), spills


def check(compiled: dict[str, str]) -> list[str]:
    stale = [
        f"{ptx_path(module).name} is not what the sources give: run tools/ptx.py write"
        for module, ptx in compiled.items()
        if not ptx_path(module).exists() or ptx_path(module).read_text() != ptx
    ]
    if stale:
        return stale
    problems = []
    jobs = [(module, target) for module in compiled for target in TARGETS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (module, target), (registers, found) in zip(
            jobs, pool.map(lambda job: assemble(*job), jobs), strict=True
        ):
            print(f"{module:13} {target:7} {registers}")
            problems += found
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["write", "check"])
    action = parser.parse_args().action
    nvrtc = load_nvrtc()
    modules = (KERNELS / "modules.txt").read_text().split()
    compiled = {module: compile_module(nvrtc, module) for module in modules}
    if action == "write":
        for module, ptx in compiled.items():
            ptx_path(module).write_text(ptx)
    elif problems := check(compiled):
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    else:
        print(f"The PTX is current, and assembles for {', '.join(TARGETS)} without spills")
