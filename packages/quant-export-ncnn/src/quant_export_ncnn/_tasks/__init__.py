"""The measures by which the user judges a model: those of its task."""
