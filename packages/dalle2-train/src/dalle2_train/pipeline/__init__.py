"""Using a trained model: the `DALLE2` pipeline, its export, and the image files of the commands."""
