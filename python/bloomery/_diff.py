"""`bloomery diff` as an assertion."""

import os
import shutil
import subprocess
from importlib import metadata


class DiffError(RuntimeError):
    """The two sides could not be compared. Not an AssertionError, as nothing was found wrong."""


def assert_agrees(
    ref: str | os.PathLike[str], engine: str | os.PathLike[str], *options: str | os.PathLike[str]
) -> None:
    """Raises AssertionError, with the report, if `engine` diverges from `ref`.

    Each is a trace, a dump, a model or a hub id. `options` are those of `bloomery diff`.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    done = subprocess.run(
        [program(), "diff", *options, "--", ref, engine],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode == 1:
        raise AssertionError(done.stdout)
    if done.returncode != 0:
        raise DiffError(done.stderr.strip() or f"bloomery ended with status {done.returncode}")


def program() -> str:
    """The `bloomery` installed with this wheel (it may not be on PATH), or else the one on PATH."""
    for wheel in metadata.distributions(name="bloomery"):
        for file in wheel.files or ():
            if file.name == "bloomery":
                return str(file.locate())
    if found := shutil.which("bloomery"):
        return found
    raise DiffError("the program `bloomery` is not installed")
