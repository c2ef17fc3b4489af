"""What families are built from: model contracts, configs, the registry and checkpoint names."""
