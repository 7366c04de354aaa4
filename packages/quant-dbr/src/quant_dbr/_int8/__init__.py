"""The converted model, which stores and multiplies integers."""
