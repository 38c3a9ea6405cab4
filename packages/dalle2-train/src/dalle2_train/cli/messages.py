"""Printing for the user."""

import os
import sys
from pathlib import Path

from filelock import FileLock
from typer import echo


def say(line: str) -> None:
    echo(_harmless(line))


def _harmless(line: str) -> str:
    """File names, captions and the like may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def launcher_folder() -> Path | None:
    """Under torchrun, the temporary folder that this machine's processes share."""
    own_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # FOLDER/RANK/error.json
    folder = Path(own_file).parent.parent if own_file else None
    return folder if folder and folder.is_dir() else None


def complain(message: str) -> None:
    """On stderr. Of a machine's processes, only the first to meet an error or a warning says it."""
    message = "\n".join(map(_harmless, message.split("\n")))
    folder = launcher_folder()
    if folder is None:
        print(message, file=sys.stderr)
        return
    # torchrun kills all processes when one exits, so the lock holds the others until this one has printed.
    with FileLock(folder / "said.lock"), (folder / "said.txt").open("a+", encoding="ascii") as said:
        said.seek(0)
        if (entry := f"{message!a}\n") not in said.readlines():
            print(message, file=sys.stderr, flush=True)
            said.write(entry)
