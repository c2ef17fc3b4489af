"""Steering what a tiny model samples, for tests of reinforcement learning."""

import numpy as np

from jaxmodels.engine.sequence import Sequence


def soon_ending(reference):
    """The transformers model stops at any of 30 tokens, so its completions differ in length."""
    reference.generation_config.eos_token_id = [2, *range(230, 259)]
    return reference


def forcing(monkeypatch, script):
    """Each request samples the ids `script(place)`, with their true log-probabilities."""

    def allowed_tokens(sequence, number, vocab_size):
        ids = script(sequence.request.place)
        token = ids[min(number, len(ids) - 1)]  # a step may run ahead of the end
        return np.packbits(np.arange(vocab_size) == token, bitorder="little")

    monkeypatch.setattr(Sequence, "allowed_tokens", allowed_tokens)
