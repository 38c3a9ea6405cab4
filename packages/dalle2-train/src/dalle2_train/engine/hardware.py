"""TRANSITIONAL: import from .runtime."""

from .runtime import half_precision, has_fast_bf16, launched
from .runtime import make_runtime as make_accelerator

__all__ = ["half_precision", "has_fast_bf16", "launched", "make_accelerator"]
