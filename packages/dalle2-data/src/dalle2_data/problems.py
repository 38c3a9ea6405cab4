"""The record of what was wrong with a data set, and the limit past which reading stops."""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from diffusion_core.errors import InputError

MAX_BAD_SHARE = 0.25
MAX_NAMED = 100_000
MAX_LOGGED = 5
EXAMPLES = 3
NAME_LENGTH, REASON_LENGTH = 160, 400
# A share is judged on this many samples at least, so that a few early failures stop nothing.
ENOUGH_TO_JUDGE = 400

logger = logging.getLogger("dalle2_data")

Call = tuple[str, tuple[Any, ...]]
"""The name of a method of `Problems`, and its arguments."""


class BadSample(Exception):
    """One sample cannot be used. The message says why."""


def shorten(text: str, length: int) -> str:
    """Both ends are kept, because a path differs from its neighbours at the end."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-(length // 2 - 3) :]}"


def _line(name: str, reason: str) -> str:
    return f"{shorten(name, NAME_LENGTH)}: {shorten(reason, REASON_LENGTH)}"


@dataclass
class Group:
    """The problems of one kind."""

    kind: str
    is_warning: bool = False
    count: int = 0
    examples: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        (name, reason), *others = self.examples
        if self.count == 1:
            return _line(name, reason)
        first = shorten(name, NAME_LENGTH) + shorten(reason.removeprefix(self.kind), NAME_LENGTH)
        names = [
            first,
            *(shorten(name, NAME_LENGTH) for name, _ in others),
            *["..."][: self.count > EXAMPLES],
        ]
        return f"{self.count:,} x {shorten(self.kind, REASON_LENGTH)}: {', '.join(names)}"


class Problems:
    """Records each problem once, and calls `listener` with each new one.

    A reason begins with its kind, which is the same for all files. Particulars follow in parentheses.
    """

    def __init__(self, max_bad_share: float = MAX_BAD_SHARE) -> None:
        self.max_bad_share = max_bad_share
        self.listener: Callable[[str], object] = self._log
        self._lines: dict[tuple[str, str], None] = {}
        self._groups: dict[str, Group] = {}
        self._logged: int | None = None  # The number of kinds, once those met on opening are logged.
        self._skipped: set[str] = set()
        self.opening_share = 0.0
        """The share of the samples, or of the shards, that were found unusable on opening."""
        self._tried = self._bad = 0
        self._unnamed = 0  # Bad reads past MAX_NAMED, which cannot be told from those of earlier epochs.
        self._lost: dict[str, int] = {}
        self._example = ""

    @property
    def lines(self) -> list[str]:
        return [_line(*problem) for problem in list(self._lines)]

    @property
    def groups(self) -> list[Group]:
        """Warnings first, and then the commonest."""
        return sorted(
            self._groups.values(), key=lambda group: (not group.is_warning, -group.count, group.kind)
        )

    def summary(self, most: int) -> list[str]:
        """One line for each of the first `most` kinds."""
        groups = self.groups
        lines = [str(group) for group in groups[:most]]
        if rest := groups[most:]:
            lines.append(f"{sum(group.count for group in rest):,} more, of {len(rest):,} other kinds")
        return lines

    def note(self, name: str, reason: str) -> bool:
        """Record a problem that loses no sample, and return whether it is new."""
        is_new = (name, reason) not in self._lines
        if is_new:
            if len(self._lines) < MAX_NAMED:
                self._lines[name, reason] = None
            group = self._group(reason)
            group.count += 1
            if len(group.examples) < EXAMPLES:
                group.examples.append((name, reason))
            self.listener(_line(name, reason))
        return is_new

    def warn(self, name: str, reason: str) -> None:
        """Record a sign that the data is misread as a whole. It is shown before other problems."""
        self._group(reason).is_warning = True
        self.note(name, reason)

    def _group(self, reason: str) -> Group:
        kind = reason.partition(" (")[0]
        return self._groups.get(kind) or self._groups.setdefault(kind, Group(kind))

    def announce(self) -> None:
        """Log the problems met on opening. From now on, the first of each new kind is logged when met."""
        if self._logged is None:
            self._logged = len(self._groups)
            for line in self.summary(MAX_LOGGED):
                _warn(line)
            if len(self._lines) > len(self._groups) or len(self._groups) > MAX_LOGGED:
                _warn("`dalle2-train check` lists all of the data's problems.")

    def gap(self, name: str) -> None:
        """Record a sample with no embedding. Gaps are a part of the formats, so they stop nothing."""
        if name not in self._skipped:  # Then the gap's cause has been named.
            self.note(name, "has a gap in place of its embedding, so it is left out")

    def skip(self, name: str, reason: str) -> None:
        """Record a sample that is left out."""
        is_named = len(self._lines) < MAX_NAMED
        if is_named:
            self._skipped.add(name)
        if self.note(name, reason):
            self._bad += is_named
            self._unnamed += not is_named
            self._example = self._example or _line(name, reason)

    def lose(self, name: str, reason: str, samples: int) -> None:
        """Record the samples that a shard lacks. They are read together, so they count against all."""
        self._lost[name] = samples
        self._example = self._example or _line(name, reason)
        self.note(name, reason)

    def finish_listing(self, expected: int) -> None:
        """Judge the samples dropped while listing `expected` ones; `judge` does not count them again."""
        self.opening_share = (self._bad + self._unnamed) / expected
        self._stop_if_many(self.opening_share, expected, ", and --captions none takes the pictures alone")
        self._bad, self._unnamed, self._example = 0, 0, ""

    def judge(self, tried: int, count: int) -> None:
        """Count `tried` more reads from `count` samples, and stop if too many were bad."""
        self._tried += tried
        reads = max(self._tried, ENOUGH_TO_JUDGE)
        self._stop_if_many(self._share(reads, count), min(count, reads))

    def journal(self) -> deque[Call]:
        """In a worker process: all that is recorded from now on is listed too, for the parent's `replay`."""
        calls, own = deque[Call](), copy.copy(self)
        own.listener = lambda _: None

        def call(method: str, *arguments: Any) -> Any:
            calls.append((method, arguments))
            return getattr(own, method)(*arguments)

        for method in "note", "warn", "gap", "skip", "lose", "judge":
            setattr(self, method, partial(call, method))
        return calls

    def replay(self, calls: Iterable[Call]) -> None:
        for method, arguments in calls:
            getattr(self, method)(*arguments)

    def bad_share(self, count: int) -> float:
        """The larger of the two shares that are judged: on opening, and while reading."""
        return max(self.opening_share, self._share(max(self._tried, 1), count))

    def _share(self, reads: int, count: int) -> float:
        return self._bad / min(count, reads) + self._unnamed / reads + sum(self._lost.values()) / count

    def _stop_if_many(self, share: float, among: int, other_remedy: str = "") -> None:
        if self.max_bad_share < 1 and share > self.max_bad_share:
            raise InputError(
                f"{round(share * among):,} of {among:,} samples are unusable, past the limit of "
                f"{self.max_bad_share:.0%}. The first is {self._example}. "
                f"Mend or remove them; `dalle2-train check` lists them all{other_remedy}."
            )

    def _log(self, line: str) -> None:
        if self._logged is not None and self._logged < len(self._groups) <= 2 * MAX_LOGGED:
            self._logged = len(self._groups)
            _warn(f"{line}. `dalle2-train check` lists any more of this kind.")


def _warn(line: str) -> None:
    logger.warning("%s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
