"""Moved."""

from .config import sections_in  # noqa: F401
