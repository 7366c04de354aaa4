"""Seeing what a model computes as it runs. Prepared and converted models share this."""
