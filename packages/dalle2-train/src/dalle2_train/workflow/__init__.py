"""From data to a run folder: `planning` resolves the config, and `run` executes it."""
