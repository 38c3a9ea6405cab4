"""Data sets that are Python objects: map-style ones, Hugging Face ones and webdataset pipelines."""
