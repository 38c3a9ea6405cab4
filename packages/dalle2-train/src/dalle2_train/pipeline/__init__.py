"""Using a trained model: `DALLE2`, and the picture files that the commands read and write."""
