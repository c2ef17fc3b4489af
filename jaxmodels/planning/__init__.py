"""What a model will need on each device, from its config alone."""
