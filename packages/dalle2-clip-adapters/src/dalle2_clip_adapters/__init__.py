"""A trainable CLIP, and adapters for pretrained ones."""

__version__ = "0.1.0"
