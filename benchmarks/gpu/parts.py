"""Running a part in a process of its own, so that a crash ends no other, and its peak memory is its own."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

Part = Callable[[torch.device, Path], Iterator[str]]  # It gets a folder for its files, and yields its lines.

LINES_OF_A_FAILURE = 60


def in_child(part: Part, device: torch.device, folder: Path) -> None:
    """The part's own lines are printed, and all other output goes to its log."""
    with os.fdopen(os.dup(1), "w") as shown, (folder / "log").open("w") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
        for line in part(device, folder):
            print(line, file=shown, flush=True)


def run(part: Part, device: torch.device, seconds: float) -> str:
    """Returns how the part ended, in words that follow its title."""
    # Forking saves importing torch again, but a process that may have touched CUDA cannot be forked.
    method = "fork" if device.type == "cpu" and sys.platform == "linux" else "spawn"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        child = multiprocessing.get_context(method).Process(
            target=in_child, args=(part, device, Path(folder))
        )
        child.start()
        child.join(seconds)
        if child.is_alive():
            for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                process.kill()
            child.join()
            return "ran out of time"
        if child.exitcode:
            log = Path(folder, "log").read_text(errors="replace").splitlines()[-LINES_OF_A_FAILURE:]
            print("", "```", *log, f"Exit status {child.exitcode}", "```", sep="\n")
    return "failed" if child.exitcode else "passed"
