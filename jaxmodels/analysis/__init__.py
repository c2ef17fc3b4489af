"""Views of a model and of what the compiler makes of it."""
