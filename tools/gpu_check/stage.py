"""Builds a folder that holds everything the GPU machine needs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

MAX_BYTES = 64 << 20
# By the kind and name of the cargo target.
BINARIES = {
    ("bin", "bloomery"): "bloomery",
    ("test", "kernels"): "kernel-tests",
    ("test", "cli"): "cli-tests",
}


def stage(tools: Path, staging: Path) -> None:
    root = tools.parent
    build = ["cargo", "test", "--release", "--no-run", "--message-format=json-render-diagnostics"]
    build += ["--test", "kernels", "--test", "cli"]
    messages = subprocess.run(build, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout
    built = {
        (message["target"]["kind"][0], message["target"]["name"]): message["executable"]
        for message in map(json.loads, messages.splitlines())
        if message.get("executable")
    }

    shutil.rmtree(staging, ignore_errors=True)
    shutil.copytree(root / "fixtures", staging / "fixtures")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(tools / "gpu_check", staging / "gpu_check", ignore=ignore)
    shutil.copy(tools / "gpu-check", staging)
    for target, name in BINARIES.items():
        subprocess.run(["strip", "-o", staging / name, built[target]], check=True)

    size = sum(file.stat().st_size for file in staging.rglob("*") if file.is_file())
    if size > MAX_BYTES:
        sys.exit(f"error: {staging} holds {size >> 20} MiB, over the limit of {MAX_BYTES >> 20}")
    print(f"{staging} holds {size / (1 << 20):.1f} MiB")
