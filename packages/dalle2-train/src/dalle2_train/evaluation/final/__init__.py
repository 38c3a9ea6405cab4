"""What the final evaluation has the finished models draw, and which metrics it applies to that."""
