"""Measuring each stage on held-out data: `validation` while it trains, and `run` once it is finished."""
