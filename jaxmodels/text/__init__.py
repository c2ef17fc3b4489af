"""From text to tokens, in the same way for inference and for training."""
