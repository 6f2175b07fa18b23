"""What bloomery runs with `python -c`. The rest of this package arrives on the connection."""

# ruff: noqa: E402
import sys

# `-c` puts the current folder on the path, and that may be a checkpoint with a `torch.py` in it.
sys.path[:] = [folder for folder in sys.path if folder]

import importlib.abc
import importlib.util
import json
import os
import signal
import socket
import threading
import time
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "bloomery_replay"
WATCH_SECONDS = 0.5


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, sources: dict[str, str], connection: socket.socket) -> None:
        self.sources = {f"{PACKAGE}.{name}": code for name, code in sources.items()} | {PACKAGE: ""}
        self.connection, self.last_sent = connection, time.monotonic()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # Importing PyTorch from a slow disk is no hang.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and time.monotonic() - self.last_sent > WATCH_SECONDS:
            self.connection.sendall(b'{"tick": true}\n')
            self.last_sent = time.monotonic()
        if name not in self.sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=name == PACKAGE)

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.sources[module.__name__], module.__name__, "exec"), vars(module))


def end_with(parent: int) -> None:
    """Ends this process and all that it started, once bloomery has gone."""
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with connection.makefile("rb") as reader:
        sys.meta_path.insert(0, Importer(json.loads(reader.readline()), connection))
    packages = ("torch", "transformers")
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        connection.sendall(json.dumps({"missing": " ".join(missing)}).encode() + b"\n")
        return
    server = importlib.import_module(f"{PACKAGE}.server")
    connection.sendall(b'{"reply": null}\n')
    server.serve(connection)


if __name__ == "__main__":
    main()
