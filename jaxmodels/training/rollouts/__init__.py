"""Rollouts: the completions that a model writes for itself to learn from.

`feed` puts the parts together for each step. `episodes` samples from the engine and runs any
tools, `rewards` scores what came of that, and `batches` packs it for `objectives.grpo`'s loss.
"""
