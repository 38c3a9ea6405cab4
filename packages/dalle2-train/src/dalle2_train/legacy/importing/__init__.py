"""From the predecessor's checkpoints to our models."""
