"""What the log says of each stage's training: its totals, its curves and what went wrong."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...engine.trackers import iter_metrics
from ...layout import CLIP, PRIOR
from .charts import Chart, Point, line_chart
from .names import METRICS, metric_title, part_title

OVERFIT_RISE = 0.15

_LOSSES = {
    "training": "loss",
    "validation": "validation/loss",
    "validation, no EMA": "validation/online/loss",
}
_SCORES = {
    "recall at 1": {
        "image to caption": "validation/image_to_text_recall_at_1",
        "caption to image": "validation/text_to_image_recall_at_1",
        "image to caption, no EMA": "validation/online/image_to_text_recall_at_1",
    },
    "cosine to the true image": {
        "prior": "validation/similarity_to_image",
        "text baseline": "validation/baseline_similarity",
        "prior, no EMA": "validation/online/similarity_to_image",
        "unrelated captions": "validation/control_similarity",
    },
}


class StageLog:
    """Holds each metric's steps and values in turn, in an array. Rows as dicts take ten times the memory."""

    def __init__(self, name: str, held_out: bool) -> None:
        self.name, self.held_out, self.step = name, held_out, 0
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: Mapping[str, Any]) -> None:
        self.step = row["step"]
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._columns[metric].extend((self.step, value))

    @property
    def title(self) -> str:
        return part_title(self.name)

    def series(self, metric: str) -> list[Point]:
        column = self._columns.get(metric, ())
        return list(zip(map(int, column[::2]), column[1::2], strict=True))

    def last(self, metric: str) -> float:
        return self._columns.get(metric, [0])[-1]

    def score_charts(self) -> Iterator[Chart]:
        yield from self._chart("loss", _LOSSES if self.held_out else {"training": "loss"}, allow_log=True)
        for title, lines in (_SCORES | self._other_scores()).items():
            if any(len(self.series(metric)) > 1 for metric in lines.values()):
                yield from self._chart(title if self.held_out else f"{title}, on training data", lines)

    def optimizer_charts(self) -> Iterator[Chart]:
        yield from self._chart("learning rate", {"": "lr"})
        yield from self._chart("gradient norm", {"": "grad_norm"}, allow_log=True)
        yield from self._chart("samples per second", {"": "samples_per_second"})

    def warnings(self) -> Iterator[str]:
        if 0 < (progress := self.last("progress")) < 1:
            yield f"{self.title} is {math.floor(100 * progress)}% trained. Repeat its command to resume."
        if skipped := self.last("skipped_steps"):
            yield f"{self.title} skipped {skipped:,.0f} of its steps for a non-finite loss or gradient."
        if self.held_out and (sign := self._sign_of_overfitting()):
            *earlier, last = (loss for _, loss in self.series("validation/loss"))
            time = "; more time does not" if last > min(earlier, default=last) else ""
            yield f"{self.title}'s validation loss {sign}: it is overfitting. More data helps{time}."

    def _other_scores(self) -> dict[str, dict[str, str]]:
        """A chart for each further validation score, so that a new stage or metric needs no entry here."""
        listed = {metric for lines in (_LOSSES, *_SCORES.values()) for metric in lines.values()}
        if self.name in (CLIP, PRIOR):  # Their lesser scores are left to the tables.
            listed |= {f"validation/{name}" for name in METRICS}
        keys = [key for key in self._columns if key not in listed]
        found = filter(None, (re.fullmatch(r"validation/(?!online/)(.+)(?<!_error)", key) for key in keys))
        return {
            metric_title(key[1]): {"EMA": key[0], "no EMA": f"validation/online/{key[1]}"} for key in found
        }

    def _sign_of_overfitting(self) -> str | None:
        if not (losses := self.series("validation/loss")):
            return None
        (step, best), last = min(losses, key=lambda point: point[1]), losses[-1][1]
        # The floors are for a loss that is all but zero, which changes by large shares that mean nothing.
        if last - best > OVERFIT_RISE * max(best, losses[0][1] / 2, 0.01):
            return f"rose from {best:.3g} at step {step:,} to {last:.3g}"
        if self.series("discriminator/loss"):
            return None  # The training loss then has an adversarial term, of either sign.
        training = dict(self.series("loss")).get(losses[-1][0], math.inf)
        return f"is {last:.3g}, against {training:.3g} in training" if last > 2 * training + 0.1 else None

    def _chart(self, title: str, lines: dict[str, str], allow_log: bool = False) -> list[Chart]:
        series = {label: self.series(metric) for label, metric in lines.items()}
        chart = line_chart(f"{self.title}: {title}", series, allow_log)
        return [chart] if chart else []


def read_training(run: Path, held_out: bool = True) -> list[StageLog]:
    stages: dict[str, StageLog] = {}
    for row in iter_metrics(run):
        if row["stage"] not in stages:
            stages[row["stage"]] = StageLog(row["stage"], held_out)
        stages[row["stage"]].add(row)
    return [stage for stage in stages.values() if stage.series("loss") or stage.series("lr")]
