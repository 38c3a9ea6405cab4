"""Stored embeddings in clip-retrieval's layout."""
