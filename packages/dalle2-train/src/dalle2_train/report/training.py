"""What the log says of each stage's training: its totals, its curves and what went wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..trackers.jsonl import read_metrics
from .charts import Chart, Point, line_chart
from .names import part_title

OVERFIT_RISE = 0.15

_LOSSES = {
    "training": "loss",
    "validation": "validation/loss",
    "validation, no EMA": "validation/online/loss",
}
_CHARTS = {
    "Recall at 1, in validation": {
        "picture to caption": "validation/image_to_text_recall_at_1",
        "caption to picture": "validation/text_to_image_recall_at_1",
        "picture to caption, no EMA": "validation/online/image_to_text_recall_at_1",
    },
    "Cosine to the true image, in validation": {
        "prior": "validation/similarity_to_image",
        "text baseline": "validation/baseline_similarity",
        "prior, no EMA": "validation/online/similarity_to_image",
        "unrelated captions": "validation/control_similarity",
    },
}
_OPTIMIZER_CHARTS = {
    "Learning rate": "lr",
    "Gradient norm": "grad_norm",
    "Samples per second": "samples_per_second",
}


@dataclass(frozen=True)
class Training:
    name: str
    rows: list[dict[str, Any]]

    @property
    def title(self) -> str:
        return part_title(self.name)

    def series(self, metric: str) -> list[Point]:
        values = ((row["step"], row.get(metric)) for row in self.rows)
        return [
            (step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)
        ]

    def last(self, metric: str) -> float:
        return next((value for _, value in reversed(self.series(metric))), 0)

    def charts(self) -> list[Chart]:
        wanted = {"Loss": _LOSSES, **_CHARTS} | {title: {"": key} for title, key in _OPTIMIZER_CHARTS.items()}
        charts = (
            line_chart(
                title,
                {label: self.series(metric) for label, metric in lines.items()},
                allow_log=title in ("Loss", "Gradient norm"),
            )
            for title, lines in wanted.items()
        )
        return [chart for chart in charts if chart]

    def warnings(self) -> Iterator[str]:
        if 0 < self.last("progress") < 1:
            yield f"{self.title} is {math.floor(100 * self.last('progress'))}% trained. The same command goes on."
        if skipped := self.last("skipped_steps"):
            yield f"{self.title} skipped {skipped:,.0f} of its steps, because a loss or gradient was not finite."
        if losses := self.series("validation/loss"):
            (step, best), last = min(losses, key=lambda point: point[1]), losses[-1][1]
            # A loss that is all but zero rises by large shares that mean nothing.
            if last - best > OVERFIT_RISE * max(best, losses[0][1] / 2, 0.01):
                yield (
                    f"{self.title}'s validation loss rose from {best:.3g} at step {step:,} to {last:.3g}: it is "
                    "learning its training data by heart. More data helps; more time does not."
                )


def read_training(run: Path) -> list[Training]:
    stages: dict[str, Training] = {}
    for row in read_metrics(run):
        stages.setdefault(row["stage"], Training(row["stage"], [])).rows.append(row)
    return [stage for stage in stages.values() if stage.series("loss") or stage.series("lr")]
