"""A run's report: one self-contained HTML file. Nothing here imports torch."""
