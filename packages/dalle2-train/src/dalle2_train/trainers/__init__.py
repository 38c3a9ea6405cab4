"""Thin trainers on the one engine, for people who write their own loop."""

from .models import ClipTrainer, DecoderTrainer, DiffusionPriorTrainer, VQGanVAETrainer

__all__ = ["ClipTrainer", "DecoderTrainer", "DiffusionPriorTrainer", "VQGanVAETrainer"]
