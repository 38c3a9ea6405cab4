"""Checkpoint files, their folders and their copies. Only `Checkpoint` needs torch."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

from .config import CheckpointConfig
from .folder import CheckpointFolder
from .record import read_record
from .remote import download

if TYPE_CHECKING:
    from .file import Checkpoint
else:
    __getattr__ = lazy_exports(__name__, {"Checkpoint": ".file"})

__all__ = ["Checkpoint", "CheckpointConfig", "CheckpointFolder", "download", "read_record"]
