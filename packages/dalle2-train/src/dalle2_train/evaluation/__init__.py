"""Measuring each stage on held-out data."""
