"""Writes the quick part of the gauntlet: tiny models, one case of each fault, and a manifest."""

import json
import shutil
from pathlib import Path

from gauntlet_runs import cases, four_defects, serving
from gauntlet_runs.families import cases as families
from gauntlet_runs.library import Library
from gauntlet_runs.score import MANIFEST
from gauntlet_runs.setups import HEALTHY
from oracle.folder import Json, fresh


def write_manifest(folder: Path, made: list[Json], others: Json) -> None:
    """Also removes the models that no case uses."""
    used = {word for case in (*made, *others.values()) for word in case["arguments"]}
    for model in folder.glob("models/*"):
        if f"models/{model.name}" not in used:
            shutil.rmtree(model)
    entries = "".join(f'"{key}": {json.dumps(entry)},\n' for key, entry in others.items())
    lines = ",\n".join(json.dumps(case) for case in made)
    text = f'{{"format": 1,\n{entries}"cases": [\n{lines}\n]}}\n'
    (folder / MANIFEST).write_text(text, encoding="utf-8")


def write(folder: Path) -> None:
    library = Library(folder, None, tiny=True)
    turn = len(cases.FAULTS) + -(-len(cases.FAULTS) // (cases.HEALTHY_EVERY - 1))
    made = cases.make(range(turn), library)
    write_manifest(folder, made, {"four_defects": four_defects.write_tiny(library)})


def write_serving(folder: Path) -> None:
    """The first seed of each healthy kind, and of each of the suite's own faults."""
    first: dict[serving.Slot, int] = {}
    for seed in range(5 * max(len(serving.OWN_FAULTS), len(HEALTHY))):
        first.setdefault(serving.slot_of(seed), seed)
    seeds = [seed for slot, seed in first.items() if not slot.core_fault]
    library = Library(fresh(folder), None, tiny=True)
    write_manifest(folder, cases.make(seeds, library, serving.SUITE), {})


def write_families(folder: Path) -> None:
    write_manifest(folder, families.make(families.quick_seeds(), fresh(folder), tiny=True), {})
