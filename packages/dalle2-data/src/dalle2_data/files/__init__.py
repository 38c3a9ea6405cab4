"""Reading one file, wherever it lies and however it was saved."""
