"""Weights stored in fewer bits: the format, and which of a model's weights take it."""
