"""From data to a run folder: `planning` resolves the config, and `training` executes it."""
