"""Images in a folder, and their captions."""
