"""Trackers: the console, a JSONL file, TensorBoard and Weights & Biases."""
