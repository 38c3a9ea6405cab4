"""All that knows the files of dalle2-pytorch, the predecessor: its configs and its checkpoints."""
