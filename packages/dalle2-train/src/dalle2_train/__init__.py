"""One command from captioned pictures to a trained unCLIP."""

__version__ = "0.1.0"
