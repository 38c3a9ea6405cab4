"""The final evaluation: what the finished models generate, and which metrics are applied to it."""
