"""A verdict, and how sure a score must be to give one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..record import Scores

Level = Literal["weak", "unclear", "fair", "good"]
LEVELS: tuple[Level, ...] = ("weak", "unclear", "fair", "good")
STANDARD_ERRORS = 1.65  # A one-sided bound of 95%.


@dataclass(frozen=True)
class Finding:
    level: Level
    verdict: str
    """A predicate, such as "ignores its embedding"."""
    evidence: str
    remedy: str = ""
    cost: float = 1.0
    """The share of the images that it spoils, where that is measured."""

    @property
    def rank(self) -> tuple[int, float]:
        return LEVELS.index(self.level), -self.cost


def worst(findings: Iterable[Finding]) -> Finding:
    """Of equally bad ones, the first."""
    return min(findings, key=lambda finding: finding.rank)


def bounds(scores: Scores, name: str) -> tuple[float, float]:
    margin = STANDARD_ERRORS * scores.get(f"{name}_error", float("inf"))
    return scores[name] - margin, scores[name] + margin


def level_of(scores: Scores, name: str, weak: float, good: float) -> Level:
    """Weak only if the score is clearly beyond `weak`, and good only if it clearly is not.

    If `good` is the lower of the two, less is better.
    """
    sign = 1 if good > weak else -1
    low, high = sorted(sign * bound for bound in bounds(scores, name))
    if high < sign * weak:
        return "weak"
    if low < sign * weak and high >= sign * good:
        return "unclear"
    return "good" if sign * scores[name] >= sign * good else "fair"


def graded(level: Level, evidence: str, remedy: str, weak: str, fair: str, good: str) -> Finding:
    """`weak`, `fair` and `good` are the verdicts."""
    if level == "unclear":
        return Finding(level, "cannot be judged on so few samples", evidence)
    if level == "good":
        return Finding(level, good, evidence)
    return Finding(level, weak if level == "weak" else fair, evidence, remedy)
