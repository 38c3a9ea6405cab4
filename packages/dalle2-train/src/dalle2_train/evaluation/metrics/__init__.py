"""Scores of embeddings and pictures. They know nothing of runs or of our models' stages."""
