"""`dalle2-train pack`: any data set as WebDataset shards."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .check import WORKERS, data_options, problem_lines, progress_bar, unlogged_problems
from .flags import Captions, set_flag
from .messages import say


def pack(
    data: Annotated[str, Argument(help="A folder of pictures, a caption table or shards.")],
    out: Annotated[Path, Option(help="A new or empty folder for the shards.")],
    shard_size: Annotated[int, Option(help="The number of samples in each shard, up to 10,000.")] = 1000,
    captions: Captions = None,
    sets: Annotated[list[str] | None, set_flag("data.max_bad_share=0.5")] = None,
) -> None:
    """Write a data set as WebDataset shards, in img2dataset's layout."""
    from dalle2_data import write_shards

    from ..workflow.data import open_data

    with unlogged_problems():
        source = open_data(data, data_options(captions, sets))
        say(f"Found {source}.")
        with progress_bar("Packed") as progress:
            written = write_shards(source, out, shard_size=shard_size, workers=WORKERS, progress=progress)
    for line in problem_lines(source):
        say(line)
    say(f"Wrote {written:,} samples to {out}. Give that folder to `dalle2-train run` as its DATA.")
