"""The run's own log: one JSON object per line."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusion_core.files import PathLike, atomic_path
from diffusion_core.versions import check_stamp

from .sink import Sink

FORMAT_VERSION = 1
FILE_NAME = "metrics.jsonl"


def read_metrics(run_folder: PathLike) -> list[dict[str, Any]]:
    """The rows in order, each with `stage`, `step` and its metrics. A line that was cut short is left out."""
    path = Path(run_folder) / FILE_NAME
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and {"stage", "step"} <= row.keys():
            check_stamp(row, FORMAT_VERSION, path)
            rows.append(row)
    return rows


class JsonlSink(Sink):
    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / FILE_NAME

    def begin(self, stage: str, step: int) -> None:
        kept = [row for row in read_metrics(self.path.parent) if row["stage"] != stage or row["step"] <= step]
        with atomic_path(self.path) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN, and strict readers refuse the whole line for one.
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        row = {"format_version": FORMAT_VERSION, "stage": stage, "step": step, **finite}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
