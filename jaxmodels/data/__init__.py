"""From rows as people write them to batches of token ids."""
