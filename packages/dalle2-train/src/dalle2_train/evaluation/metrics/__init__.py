"""Scores of embeddings and images. They know nothing of runs or of our models' stages."""
