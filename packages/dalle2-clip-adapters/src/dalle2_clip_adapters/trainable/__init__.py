"""Our own CLIP, with its encoders and losses."""
