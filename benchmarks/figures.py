"""What a benchmark reports."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass


class BenchmarkError(Exception):
    """A run did not do its work, so its time means nothing."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BenchmarkError(problem)


@dataclass(frozen=True)
class Figure:
    """With a peer, the bounds apply to the ratio of ours to theirs; otherwise to our value."""

    what: str
    unit: str
    ours: float
    peer: str | None = None
    theirs: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self) -> float:
        if self.theirs is None:
            return self.ours
        return self.ours / self.theirs if self.theirs else math.inf

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.judged <= self.at_most
        return None if self.at_least is None else self.judged >= self.at_least

    def line(self) -> str:
        compared = self.theirs is not None
        bound = self.at_least if self.at_most is None else self.at_most
        limit = "" if bound is None else f"{bound:.3g}x" if compared else _amount(bound, self.unit)
        return _row(
            self.what,
            _amount(self.ours, self.unit),
            "" if self.theirs is None else f"{_amount(self.theirs, self.unit)} {self.peer}",
            f"{self.judged:.2f}x" if compared else "",
            limit and f"{'>=' if self.at_most is None else '<='} {limit}",
            {True: "met", False: "MISSED", None: ""}[self.met],
        )


def heading() -> str:
    return _row("WORK", "OURS", "PEER", "RATIO", "TARGET", "RESULT")


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}".strip() if abs(value) >= 100 else f"{value:.3g} {unit}".strip()


def _row(what: str, ours: str, theirs: str, ratio: str, target: str, result: str) -> str:
    return f"{what:<58} {ours:>17}  {theirs:<23} {ratio:>7}  {target:<12} {result}".rstrip()
