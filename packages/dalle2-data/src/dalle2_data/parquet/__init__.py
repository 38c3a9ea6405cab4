"""Parquet files that hold the images themselves, as on the Hugging Face Hub."""
