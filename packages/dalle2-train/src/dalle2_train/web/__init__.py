"""The studio of `dalle2-train serve`: a page that runs the generating commands on a loaded model."""
