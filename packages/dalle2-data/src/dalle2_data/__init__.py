"""Captioned folders, WebDataset shards and stored embeddings for training unCLIP."""

__version__ = "0.1.0"
