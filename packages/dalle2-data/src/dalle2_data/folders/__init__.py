"""Pictures in a folder, and their captions."""
