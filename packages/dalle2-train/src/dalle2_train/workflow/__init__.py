"""From data to a run folder: a `request` is resolved into a config and a `plan`, which `run` executes."""
