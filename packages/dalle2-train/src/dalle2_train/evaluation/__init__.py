"""Measuring each stage on held-out data: `validators` while it trains, and `run` once it is finished."""
