"""Objectives, the training step, data, and runs that can be resumed."""
