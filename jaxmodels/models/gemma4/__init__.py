"""Gemma 4 (Gemma Team, 2026)."""
