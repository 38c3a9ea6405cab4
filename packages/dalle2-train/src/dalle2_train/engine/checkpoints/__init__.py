"""Checkpoint files, their folders and their copies elsewhere."""
