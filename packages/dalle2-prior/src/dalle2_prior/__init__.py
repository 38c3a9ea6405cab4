"""The unCLIP diffusion prior: from a CLIP text embedding to an image embedding."""

__version__ = "0.1.0"
