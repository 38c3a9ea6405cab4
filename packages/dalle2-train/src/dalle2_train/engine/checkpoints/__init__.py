"""Checkpoint files, their folders and their copies. Only `file` imports torch."""
