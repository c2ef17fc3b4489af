"""Gemma 4 (Gemma Team, 2026).

The language model is in text.py, and its config in config.py. The model with images is in
vision.py, which uses tower.py and processor.py, and its configs are in vision_config.py.
"""
