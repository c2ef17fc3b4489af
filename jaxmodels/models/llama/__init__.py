"""Llama, with Mistral, Qwen2 and Qwen3 as options."""
