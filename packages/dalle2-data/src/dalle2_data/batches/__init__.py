"""From a store's rows to batches."""
