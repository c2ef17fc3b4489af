"""LoRA: the layer, and adding it to a model or merging it in."""
