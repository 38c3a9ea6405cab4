"""Using a trained model: drawing, editing, picture files, and the folders that hold models."""
