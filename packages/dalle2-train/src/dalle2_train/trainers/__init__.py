"""Thin trainers on the one engine, for people who write their own loop."""

from .clip import ClipTrainer
from .decoder import DecoderTrainer
from .prior import DiffusionPriorTrainer
from .vqgan import VQGanVAETrainer

__all__ = ["ClipTrainer", "DecoderTrainer", "DiffusionPriorTrainer", "VQGanVAETrainer"]
