"""Noise schedules, losses, samplers and guidance for unCLIP."""

__version__ = "0.1.0"
