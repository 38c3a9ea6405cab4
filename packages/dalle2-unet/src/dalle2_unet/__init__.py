"""The unCLIP decoder: a cascade of Unets that draws a picture from a CLIP embedding."""

__version__ = "0.1.0"
