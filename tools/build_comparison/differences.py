"""Compares two results, and tells a change of wording from a change of fact."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from typing import Any

# These hold a model's output, whose every word counts.
VERBATIM_FIELDS = {"text"}
# What rewording must keep: names of stages and tensors, and numbers that are not part of a word.
NAME = r"\b(?:model|lm_head)(?:\.\w+)+|\blm_head\b"
NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?![\d_])"
FACT = re.compile(f"({NAME})|({NUMBER})")
ABSENT = "(absent)"
MAX_SHOWN_CHARS = 600


class Kind(Enum):
    WORDING = "Sentences that differ in wording alone"
    FACT = "Sentences whose numbers or stage names differ"
    VALUE = "Differences in exit codes, structure, ids, numbers or written bytes"


@dataclass(frozen=True)
class Difference:
    field: str
    old: Any
    new: Any
    command: str


def facts(sentence: str) -> tuple[set[str], list[str]]:
    found = FACT.findall(sentence)
    return {name for name, _ in found if name}, sorted(number for _, number in found if number)


def kind_of(field: str, old: Any, new: Any) -> Kind:
    """Ids, names and hashes hold no space, so a string with one is prose."""
    is_prose = all(isinstance(side, str) and " " in side for side in (old, new))
    if not is_prose or field.rpartition(".")[2] in VERBATIM_FIELDS:
        return Kind.VALUE
    return Kind.WORDING if facts(old) == facts(new) else Kind.FACT


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_SHOWN_CHARS else f"{text[:MAX_SHOWN_CHARS]}..."


class Differences:
    def __init__(self) -> None:
        # Sentences are grouped by their wording, and other values by their field.
        self.groups: dict[Kind, dict[str, list[Difference]]] = {k: defaultdict(list) for k in Kind}

    @property
    def failed(self) -> bool:
        return bool(self.groups[Kind.FACT] or self.groups[Kind.VALUE])

    def compare(self, old: Any, new: Any, command: str, field: str = "") -> None:
        if isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                self.compare(old.get(key, ABSENT), new.get(key, ABSENT), command, f"{field}.{key}")
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for was, now in zip(old, new, strict=True):
                self.compare(was, now, command, f"{field}[]")
        elif type(old) is not type(new) or old != new:
            kind = kind_of(field, old, new)
            key = field if kind is Kind.VALUE else FACT.sub("#", f"{old}\n{new}")
            self.groups[kind][key].append(Difference(field, old, new, command))

    def text(self) -> str:
        lines = []
        for kind, groups in self.groups.items():
            lines.append(f"== {kind.value}: {len(groups)}")
            for _, group in sorted(groups.items()):
                first = group[0]
                lines.append(f"{first.field} ({len(group)} times), first in {first.command}")
                lines += [f"  old  {shown(first.old)}", f"  new  {shown(first.new)}"]
        return "\n".join(lines)
