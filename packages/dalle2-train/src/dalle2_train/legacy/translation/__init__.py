"""From a training config of the predecessor to options of our one `RunConfig`."""
