"""The model families, and nothing else: one file or folder for each."""
