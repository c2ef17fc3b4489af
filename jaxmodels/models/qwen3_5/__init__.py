"""Qwen3.5 (Qwen Team, 2026): a hybrid like Qwen3-Next, dense or sparse, that also reads images."""
