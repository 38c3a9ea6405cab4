"""From a preset, the data and the user's options to one checked config. Nothing here writes."""
