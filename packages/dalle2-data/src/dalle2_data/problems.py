"""The record of what was wrong with a data set, and the limit past which reading stops."""

import logging
from collections.abc import Callable

from diffusion_core.errors import InputError

MAX_BAD_SHARE = 0.25
MAX_NAMED = 100_000
MAX_LOGGED = 5
# A share is judged on this many samples at least, so that a few early failures stop nothing.
ENOUGH_TO_JUDGE = 400

logger = logging.getLogger("dalle2_data")


class BadSample(Exception):
    """One sample cannot be used. The message says why."""


class Problems:
    """Records each problem once, and calls `listener` with each new one."""

    def __init__(self, max_bad_share: float = MAX_BAD_SHARE) -> None:
        self.max_bad_share = max_bad_share
        self.listener: Callable[[str], object] = self._log
        self._lines: dict[str, None] = {}
        self._skipped: set[str] = set()
        self.opening_share = 0.0
        """The share of the samples, or of the shards, that were found unusable on opening."""
        self._tried = self._bad = 0
        self._unnamed = 0  # Bad reads past MAX_NAMED, which cannot be told from those of earlier epochs.
        self._lost: dict[str, int] = {}
        self._example = ""

    @property
    def lines(self) -> list[str]:
        return list(self._lines)

    def note(self, name: str, reason: str) -> bool:
        """Record a problem that loses no sample, and return whether it is new."""
        line = f"{name}: {reason}"
        is_new = line not in self._lines
        if is_new:
            if len(self._lines) < MAX_NAMED:
                self._lines[line] = None
            self.listener(line)
        return is_new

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
            self._example = self._example or f"{name}: {reason}"

    def lose(self, name: str, reason: str, samples: int) -> None:
        """Record the samples that a shard lacks. They are read together, so they count against all."""
        self._lost[name] = samples
        self._example = self._example or f"{name}: {reason}"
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
        if len(self._lines) <= MAX_LOGGED:
            logger.warning("%s", line if line.isprintable() else ascii(line))
        elif len(self._lines) == MAX_LOGGED + 1:
            logger.warning("The data has more problems; `dalle2-train check` lists them all.")
