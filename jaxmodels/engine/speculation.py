"""Speculative decoding (Leviathan et al., 2023): cheap guesses at the next tokens.

Each guess is one more row of a decode step. That row's token counts only if the model itself chose
the guess before it, so guessing changes no token, also when sampling.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmodels.engine.choosing import Choice
from jaxmodels.engine.runner import Runner
from jaxmodels.engine.scheduler import Scheduler, Span, Step
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.decoder import require_language_head
from jaxmodels.sharding.hosts import to_host

UNKNOWN = -1  # a draft that the assistant has yet to write


def look_up_drafts(ids: Sequence[int], count: int) -> list[int]:
    """What followed the last n-gram before. One matching token says too little to be worth it."""
    text = np.array(ids)
    for length in range(min(3, len(ids) - 1), 1, -1):
        (starts,) = (sliding_window_view(text[:-1], length) == text[-length:]).all(axis=1).nonzero()
        if len(starts):
            found = text[starts[0] + length :][:count]
            return found[np.cumsum(found < 0) == 0].tolist()  # up to any image
    return []


def write_drafts(assistant: Runner, scheduler: Scheduler, step: Step, vocab_size: int) -> None:
    """Fill in the drafts that `step` has rows for, and which are still UNKNOWN, greedily."""
    sequences = {span.sequence: None for span in step.rows if span}
    guessing = [each for each in sequences if each.drafts[:1] == [UNKNOWN]]
    for number in range(max((len(each.drafts) for each in guessing), default=0)):
        starts = {s: len(s.tokens) - 1 + number for s in guessing if number < len(s.drafts)}
        own = scheduler.decode_step([Span(each, at, at + 1) for each, at in starts.items()])
        states, tables = assistant.forward(own)
        chosen = assistant.choose(states.last, tables, [Choice()] * len(own.rows), {})
        for span, token in zip(own.rows, to_host(chosen.tokens).tolist(), strict=False):
            if span is not None:
                span.sequence.drafts[number] = token if 0 <= token < vocab_size else 0


def require_assistant(model: Any, assistant: Any) -> None:
    require_weights(assistant)
    require_language_head(assistant)
    if assistant.mesh != model.mesh or assistant.rules != model.rules:
        raise JaxModelsError("Load the assistant_model with the same mesh and rules as the model.")
