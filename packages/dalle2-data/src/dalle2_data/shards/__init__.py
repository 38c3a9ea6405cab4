"""WebDataset shards, indexed so that any sample can be read alone."""
