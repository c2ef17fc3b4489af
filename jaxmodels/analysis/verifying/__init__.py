"""A model on its mesh, held against transformers."""
