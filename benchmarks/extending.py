"""Trains the transformer of docs/extending.md on the demo's shapes, and scores it as the demo does."""

import argparse
import re
from pathlib import Path
from typing import Any

from dalle2_data import open_source, write_shapes
from dalle2_train import train
from dalle2_train.workflow.demo import score_run

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


def transformer() -> type:
    """The class that the page's first example defines."""
    names: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0], names)
    return names["DiT"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="A folder for the shapes and the run.")
    out = parser.parse_args().out
    data, run = out / "shapes", out / "run"
    if not data.exists():
        write_shapes(data, 12_000)
    options = {"decoder.model.unets.0": {"kind": "dit"}, "clip.train.steps": 600, "prior.train.steps": 1000}
    model = train(data, out=run, preset="tiny", steps=3000, classes=[transformer()], set=options)
    print(score_run(run, open_source(data), model))


if __name__ == "__main__":
    main()
