"""BERT and its task heads."""
