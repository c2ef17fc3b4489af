"""MAGMA: CLIP's ResNet in front of a GPT-J with adapters."""
