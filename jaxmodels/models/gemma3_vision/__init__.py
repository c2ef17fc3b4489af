"""Gemma 3 with images. Its language model is in gemma3.py."""
