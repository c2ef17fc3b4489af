"""Model families: each is a config, a model and a table of checkpoint names."""
