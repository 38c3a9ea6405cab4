"""Checkpoint files, their folders and their copies. Only `Checkpoint` and `load_weights` need torch."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

from .config import CheckpointConfig
from .folder import CheckpointFolder
from .record import read_record
from .remote import download

if TYPE_CHECKING:
    from .file import Checkpoint, load_weights
else:
    __getattr__ = lazy_exports(__name__, {"Checkpoint": ".file", "load_weights": ".file"})

__all__ = ["Checkpoint", "CheckpointConfig", "CheckpointFolder", "download", "load_weights", "read_record"]
