"""A drawn data set of coloured shapes, for which a rule can tell whether an image is right."""
