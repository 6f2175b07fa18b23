"""The report of a diff, as objects. The fields are those of `bloomery diff --json`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Cause:
    id: str
    confirmed: bool
    detail: str
    fix: str
    alternatives: list[str]


@dataclass(frozen=True)
class Finding:
    stage: str
    also: list[str]
    cause: Cause | None
    check: str
    span: list[str]
    evidence: str
    hint: str | None
    rows: list[int]
    ranks: list[int]


@dataclass(frozen=True)
class Stage:
    name: str
    status: Literal["ok", "diverged", "unchecked"]
    error: float | None
    limit: float | None
    drift: float | None
    cosine: float | None


@dataclass(frozen=True)
class Logits:
    kl: float | None
    top1: float


@dataclass(frozen=True)
class Remark:
    """A healthy difference, or something that the input could not have shown."""

    id: str
    detail: str


@dataclass(frozen=True)
class Report:
    verdict: Literal["agree", "diverge"]
    coverage: float
    logits: Logits | None
    findings: list[Finding]
    stages: list[Stage] = field(repr=False)
    tokens: int
    reference: str
    engine: str
    healthy: list[Remark]
    untested: list[Remark]
    unknown_tensors: list[str] = field(repr=False)
    map: list[str] = field(repr=False)
    notes: list[str]
    # The report as `bloomery diff` prints it, and the whole of its JSON.
    text: str = field(repr=False)
    json: dict[str, Any] = field(repr=False)

    @property
    def agrees(self) -> bool:
        return self.verdict == "agree"

    def __bool__(self) -> bool:
        """So that `assert bloomery.diff(...)` cannot pass on a divergence."""
        return self.agrees

    def __str__(self) -> str:
        return self.text


def typed(kind: type[T], values: dict[str, Any], **parsed: Any) -> T:
    names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: (values | parsed)[name] for name in names})


def parse(json: dict[str, Any], text: str) -> Report:
    def finding(each: dict[str, Any]) -> Finding:
        return typed(Finding, each, cause=each["cause"] and typed(Cause, each["cause"]))

    return typed(
        Report,
        json,
        logits=json["logits"] and typed(Logits, json["logits"]),
        findings=[finding(each) for each in json["findings"]],
        stages=[typed(Stage, each) for each in json["stages"]],
        healthy=[typed(Remark, each) for each in json["healthy"]],
        untested=[typed(Remark, each) for each in json["untested"]],
        text=text,
        json=json,
    )
