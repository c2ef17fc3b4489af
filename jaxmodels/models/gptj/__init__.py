"""GPT-J, with optional adapters."""
