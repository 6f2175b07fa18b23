"""Saves a checkpoint so that it appears under its name only when it is whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oracle.folder import side_files


@contextmanager
def unfinished(out: Path) -> Iterator[Path]:
    """A path to write a file or folder to, which then becomes `out`."""
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out.parent) as scratch:
        path = Path(scratch, out.name)
        yield path
        shutil.rmtree(out, ignore_errors=True)
        path.rename(out)


def copy_tokenizer(source: Path, folder: Path) -> None:
    for file in side_files(source):
        shutil.copyfile(file, folder / file.name)


def save(model: Any, source: Path, out: Path, **options: bool) -> None:
    with unfinished(out) as folder:
        model.save_pretrained(folder, **options)
        copy_tokenizer(source, folder)
