"""Where a run, an export or an import keeps its models."""

from collections.abc import Container
from pathlib import Path

from diffusion_core.errors import CheckpointError

CLIP, PRIOR, DECODER = PARTS = ("clip", "prior", "decoder")
CHECKPOINTS = "checkpoints"
RUN_FILE = "run.json"
# What `diffusion_core.pretrained` writes, named here because importing it loads torch.
MODEL_FILE, WEIGHTS_FILE, MODEL_FORMAT = "config.json", "model.safetensors", 1


def holds(folder: Path, part: str) -> bool:
    return (folder / part / MODEL_FILE).is_file()


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file() or (folder / CHECKPOINTS).is_dir()


def check_replaceable(folder: Path, parts: Container[str]) -> None:
    """Refuse a folder in which another model's part would stay beside `parts`, and be loaded with them."""
    if stale := [name for name in PARTS if name not in parts and holds(folder, name)]:
        raise CheckpointError(
            f"{folder} holds another model's {' and '.join(stale)}, which this model has none to replace. "
            "Save to a new folder, or move that away."
        )


def check_drawable(folder: Path) -> None:
    """Refuse a folder without a decoder, saying what it is instead."""
    if holds(folder, DECODER):
        return
    if is_run(folder):
        raise CheckpointError(
            f"{folder} is a run that has not finished its decoder. Repeat its training command to finish "
            "it, or make a model of its checkpoints with `dalle2-train export RUN --out DIR`."
        )
    if (folder / MODEL_FILE).is_file():
        raise CheckpointError(
            f"{folder} holds one model alone. Give the folder that has clip, prior and decoder in it."
        )
    raise CheckpointError(
        f"{folder} holds no decoder. Give a folder that `dalle2-train run`, `export` or `import` wrote."
    )
