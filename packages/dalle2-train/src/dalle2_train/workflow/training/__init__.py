"""Executing a plan: each stage in turn, into the run's folder."""
