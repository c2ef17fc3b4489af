"""The contract that every model keeps, the registry, and then a file or folder for each family."""
