"""Writes the quick part of the gauntlet: tiny models, one case of each fault, and a manifest."""

import json
import shutil
from pathlib import Path

from gauntlet_runs import cases, four_defects
from gauntlet_runs.library import Library
from gauntlet_runs.score import MANIFEST


def write(folder: Path) -> None:
    library = Library(folder, None, tiny=True)
    turn = len(cases.FAULTS) + -(-len(cases.FAULTS) // (cases.HEALTHY_EVERY - 1))
    made = cases.make(range(turn), library)
    four = four_defects.write_tiny(library)
    used = {word for case in (*made, four) for word in case["arguments"]}
    for model in (folder / "models").iterdir():
        if f"models/{model.name}" not in used:
            shutil.rmtree(model)
    lines = ",\n".join(json.dumps(case) for case in made)
    text = f'{{"format": 1,\n"four_defects": {json.dumps(four)},\n"cases": [\n{lines}\n]}}\n'
    (folder / MANIFEST).write_text(text, encoding="utf-8")
