"""What a tracker is told."""

from collections.abc import Mapping


class Sink:
    """One destination for metrics. It overrides what it needs."""

    def begin(self, stage: str, step: int) -> None:
        """The stage goes on after `step`: rows beyond it come from work that was lost."""

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        """Takes one row of the stage that has begun."""

    def end(self, stage: str) -> None:
        """The stage has stopped, finished or not."""

    def close(self) -> None:
        """The run has stopped."""
