"""The file of the token vectors that were learned after a CLIP was frozen. It lies beside the weights."""

from pathlib import Path

import torch

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path
from diffusion_core.pretrained import read_tensors, write_tensors
from diffusion_core.versions import check_stamp

from .encoders import TextEncoder

FORMAT_VERSION = 1
TOKENS_FILE = "learned_tokens.safetensors"


def write_learned(encoder: TextEncoder, folder: PathLike) -> None:
    path = Path(folder, TOKENS_FILE)
    if encoder.learned is None:
        path.unlink(missing_ok=True)  # It belongs to a CLIP that has just been replaced.
        return
    ids = encoder.learned.any(1).nonzero()[:, 0]
    tensors = {"format_version": torch.tensor(FORMAT_VERSION), "ids": ids, "vectors": encoder.learned[ids]}
    with atomic_path(path) as draft:
        write_tensors(draft, tensors)


def read_learned(encoder: TextEncoder, folder: Path) -> None:
    path = folder / TOKENS_FILE
    if not path.exists():
        return
    tensors, learned = read_tensors(path), torch.zeros_like(encoder.tokens.weight)
    version = tensors["format_version"].tolist() if "format_version" in tensors else None
    check_stamp({"format_version": version}, FORMAT_VERSION, path)
    try:
        encoder.learned = learned.index_copy(0, tensors["ids"], tensors["vectors"].to(learned))
    except (KeyError, IndexError, RuntimeError) as error:
        raise CheckpointError(f"{path} belongs to another CLIP. Restore this one's, or remove it.") from error
