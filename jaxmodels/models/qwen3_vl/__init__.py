"""Qwen3-VL, whose vision tower and processor Qwen3.5 has too."""
