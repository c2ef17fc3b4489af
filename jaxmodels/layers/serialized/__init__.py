"""Layers and a loss that work through a large matrix piece by piece."""
