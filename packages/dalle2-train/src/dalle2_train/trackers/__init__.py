"""Trackers: the console, a JSONL file, TensorBoard and Weights & Biases."""

from .config import TrackerConfig, WandbConfig
from .jsonl import read_metrics
from .tracker import Sink, Tracker, open_tracker

__all__ = ["Sink", "Tracker", "TrackerConfig", "WandbConfig", "open_tracker", "read_metrics"]
