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
    """Names each problem once. `listener` hears of each new one."""

    def __init__(self, max_bad_share: float = MAX_BAD_SHARE) -> None:
        self.max_bad_share = max_bad_share
        self.listener: Callable[[str], object] = self._log
        self._lines: dict[str, None] = {}
        self._tried = self._bad = 0
        self._example = ""

    @property
    def lines(self) -> list[str]:
        return list(self._lines)

    def note(self, name: str, reason: str) -> bool:
        """Record a problem that costs no sample; true if it is new."""
        line = f"{name}: {reason}"
        is_new = line not in self._lines
        if is_new:
            if len(self._lines) < MAX_NAMED:
                self._lines[line] = None
            self.listener(line)
        return is_new

    def skip(self, name: str, reason: str) -> None:
        """Record a sample that is left out."""
        if self.note(name, reason):
            self._bad += 1
            self._example = self._example or f"{name}: {reason}"

    def judge(self, tried: int, count: int) -> None:
        """Count `tried` more reads from `count` samples, and stop if too many were bad."""
        self._tried += tried
        self.stop_if_many(min(count, max(self._tried, ENOUGH_TO_JUDGE)))

    def stop_if_many(self, among: int) -> None:
        if self.max_bad_share < 1 and self._bad > self.max_bad_share * among:
            raise InputError(
                f"{self._bad:,} of {among:,} samples are unusable, past the limit of "
                f"{self.max_bad_share:.0%}. The first is {self._example}. "
                "Mend or remove them; `dalle2-train check` lists them all."
            )

    def start_reading(self) -> None:
        """Samples dropped while listing are no longer among those that `judge` counts."""
        self._bad, self._example = 0, ""

    def _log(self, line: str) -> None:
        if len(self._lines) <= MAX_LOGGED:
            logger.warning("%s", line if line.isprintable() else ascii(line))
        elif len(self._lines) == MAX_LOGGED + 1:
            logger.warning("The data has more problems; `dalle2-train check` lists them all.")
