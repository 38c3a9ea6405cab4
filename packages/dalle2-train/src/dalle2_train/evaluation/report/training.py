"""What the log says of each stage's training: its totals, its curves and what went wrong."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from ...engine.trackers import iter_metrics
from ...layout import CLIP, PRIOR
from .advice import MORE_IMAGES, Advice
from .charts import Chart, Point, line_chart
from .names import METRICS, metric_title, part_title

OVERFIT_RISE = 0.15
DIVERGED_RISE, _SMALLEST_RISE, _WINDOWS = 0.5, 0.1, 10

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
        self._has_lost_its_loss = False
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: Mapping[str, Any]) -> None:
        self.step = row["step"]
        if "lr" in row:  # The log leaves out what is not finite.
            self._has_lost_its_loss = "loss" not in row and row.get("progress", 0) < 1
        for metric, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._columns[metric].extend((self.step, value))

    @property
    def title(self) -> str:
        return part_title(self.name)

    @property
    def peak_rate(self) -> float:
        return max((rate for _, rate in self.series("lr")), default=1)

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

    def warnings(self, advice: Advice, own_captions: bool) -> Iterator[str]:
        """With `own_captions`, most images have a caption to themselves."""
        if sign := self.sign_of_divergence():
            yield f"{self.title} diverged: its training loss {sign}. {advice.lower_rate(self.name)}"
        elif 0 < (progress := self.last("progress")) < 1:
            yield f"{self.title} is {math.floor(100 * progress)}% trained. Repeat its command to resume."
        if skipped := self.last("skipped_steps"):
            yield f"{self.title} skipped {skipped:,.0f} of its steps for a non-finite loss or gradient."
        if not (sign := self.sign_of_overfitting()):
            return
        if own_captions:
            yield (
                f"{self.title}'s validation loss {sign}: it is learning the training images by heart. "
                "Where each has its own caption, that is how a model comes to draw them, and no fault."
            )
        else:
            yield f"{self.title}'s validation loss {sign}: it is overfitting. {MORE_IMAGES}"

    def sign_of_divergence(self) -> str | None:
        """Overfitting raises only the validation loss. Divergence raises the training loss too."""
        if self._has_lost_its_loss:
            return "is not finite"
        losses = self.series("loss")
        if len(losses) < 2 or self.series("discriminator/loss"):
            return None
        # Medians, because the loss of a few small batches varies a hundredfold.
        size = math.ceil(len(losses) / _WINDOWS)
        windows = [losses[max(end - size, 0) : end] for end in range(len(losses), 0, -size)]
        medians = [(median(loss for _, loss in window), window[-1][0]) for window in windows]
        (best, step), last, first = min(medians), medians[0][0], medians[-1][0]
        if last - best <= max(DIVERGED_RISE * abs(best), DIVERGED_RISE * (first - best), _SMALLEST_RISE):
            return None
        # Validation has the same noise each time. If it ends at its best, the rise was chance.
        *earlier, final = [loss for _, loss in self.series("validation/loss")] or [math.inf]
        if earlier and final <= min(earlier) and self.last("progress") >= 1:
            return None
        return f"rose from {best:.3g} at step {step:,} to {last:.3g}"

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

    def sign_of_overfitting(self) -> str | None:
        if not self.held_out or self.sign_of_divergence() or not (losses := self.series("validation/loss")):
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
