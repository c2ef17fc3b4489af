"""Finding, reading and writing Hugging Face folders."""
