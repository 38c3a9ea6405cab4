"""The whole workflow, from data to a run folder."""
