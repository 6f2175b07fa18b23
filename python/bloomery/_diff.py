"""`bloomery diff` as a function, and as an assertion."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bloomery._report import Report, parse

if TYPE_CHECKING:
    from torch.nn import Module

    from bloomery._trace import Ids

Name = str | os.PathLike[str]


class DiffError(RuntimeError):
    """The two sides could not be compared. Not an AssertionError, as nothing was found wrong."""


def diff(
    ref: Name | Module,
    engine: Name | Module,
    *options: Name,
    ids: Ids = None,
    decode: int = 0,
    **inputs: Any,
) -> Report:
    """Compares `engine` with `ref`, and returns the report. Raises DiffError if it cannot.

    Each is a trace, a dump, a model, a hub id or an `nn.Module`. An engine that is a module is
    traced first, on `ids`, `decode` and `inputs` as `trace` takes them. `options` are those of
    `bloomery diff`.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    with tempfile.TemporaryDirectory(prefix="bloomery-") as folder:
        if not isinstance(engine, str | os.PathLike):
            from bloomery._trace import write

            module, engine = engine, Path(folder, type(engine).__name__)
            write(module, ids, engine, decode, inputs)
        elif ids is not None or decode or inputs:
            raise ValueError("inputs are for an engine that is a module: a trace holds its own")
        live = None if isinstance(ref, str | os.PathLike) else ref
        sides = ["--", ref, engine] if live is None else ["--live", "--", "live", engine]
        report = Path(folder, "report.json")
        command = [program(), "diff", "--parent-python", "--json-file", report, *options, *sides]
        status, text, errors = run(command, live)
        if status not in (0, 1):
            # The error is what follows the progress.
            error = errors[max(errors.find("error: "), 0) :].strip()
            raise DiffError(error or f"bloomery ended with status {status}")
        text, saved = (x.replace(folder + os.sep, "") for x in (text, report.read_text("utf-8")))
        return parse(json.loads(saved), text)


def assert_agrees(ref: Name | Module, engine: Name | Module, *options: Name, **inputs: Any) -> None:
    """Raises AssertionError, with the report, if `engine` diverges from `ref`. See `diff`."""
    __tracebackhide__ = True
    if not (report := diff(ref, engine, *options, **inputs)).agrees:
        raise AssertionError(report.text)


def run(command: Sequence[Any], live: Module | None) -> tuple[int, str, str]:
    """Runs bloomery, and serves the replays that it asks for. Gives its status and its outputs."""
    ours, theirs = socket.socketpair()
    text: dict[str, Any] = {"mode": "w+", "encoding": "utf-8", "errors": "replace"}
    with ours, tempfile.TemporaryFile(**text) as out, tempfile.TemporaryFile(**text) as errors:
        with theirs:
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=out, stderr=errors)
        try:
            if ours.recv(1, socket.MSG_PEEK):
                serve(ours, live)
            status = process.wait()
        finally:
            process.kill()
            process.wait()
        out.seek(0)
        errors.seek(0)
        return status, out.read(), errors.read()


def serve(connection: socket.socket, live: Module | None) -> None:
    try:
        from bloomery._replay import server
    except ModuleNotFoundError as error:
        hint = "run `pip install torch transformers`"
        raise DiffError(f"this model is replayed by PyTorch: {error}\n\nhint: {hint}") from error
    server.serve(connection, live, is_own_process=False)


def program() -> str:
    """The `bloomery` installed with this wheel (it may not be on PATH), or else the one on PATH."""
    for wheel in metadata.distributions(name="bloomery"):
        for file in wheel.files or ():
            if file.name == "bloomery":
                return str(file.locate())
    if found := shutil.which("bloomery"):
        return found
    raise DiffError("the program `bloomery` is not installed")
