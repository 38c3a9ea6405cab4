"""A drawn data set of coloured shapes, for which a rule can tell whether a picture is right."""
