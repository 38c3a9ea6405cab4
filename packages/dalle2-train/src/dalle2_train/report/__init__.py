"""A run's report: one self-contained HTML file. Nothing here imports torch."""

from .page import write_report

__all__ = ["write_report"]
