"""Speculative decoding (Leviathan et al., 2023): cheap guesses at the next tokens.

Each guess, or draft, is one more row of a decode step. The token that this row samples counts only
if the model itself sampled the draft, so drafting changes no token, at any temperature. Drafts are
looked up in the text so far, or written by an assistant: a small model with the same tokenizer.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmodels.engine.runner import Runner, SamplerInputs
from jaxmodels.engine.schedule import MIN_DECODE_ROWS, Span, Step
from jaxmodels.engine.scheduler import Scheduler
from jaxmodels.engine.sequence import Sequence
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.sharding.hosts import to_host

_UNWRITTEN = -1  # a draft that has a row, and that the assistant has yet to write
_DEFAULT_ASSISTANT_TOKENS = 3
_NGRAM_LENGTHS = (3, 2)  # one matching token says too little to be worth a row


class Drafter:
    """The drafts for `model`, from prompt lookup or from its `assistant_model`, if it has one."""

    def __init__(
        self,
        model: CausalLM,
        assistant_model: CausalLM | None,
        num_assistant_tokens: int | None,
        max_rows: int,
    ) -> None:
        if assistant_model is not None:
            _require_assistant(model, assistant_model)
        elif num_assistant_tokens is not None:
            raise JaxModelsError("num_assistant_tokens needs an assistant_model.")
        if num_assistant_tokens is None:
            num_assistant_tokens = _DEFAULT_ASSISTANT_TOKENS
        require_int("num_assistant_tokens", num_assistant_tokens, 1, MIN_DECODE_ROWS - 1)
        self._num_assistant_tokens = num_assistant_tokens
        self._vocab_size = model.config.vocab_size
        self.assistant = None
        if assistant_model is not None:
            self.assistant = Runner(assistant_model, max_rows, is_draft=True)

    def can_draft(self, sequence: Sequence) -> bool:
        if sequence.constraint is not None:  # its mask is known for only the next token
            return False
        if sequence.is_search:
            return False
        return self.assistant is not None or sequence.request.options.prompt_lookup_num_tokens > 0

    def propose(self, sequence: Sequence) -> list[int]:
        """An assistant's are placeholders, until the scheduler has said how many there can be."""
        count = sequence.request.options.prompt_lookup_num_tokens
        if count:
            return look_up_drafts(sequence.request.prompt.ids + sequence.new_ids(), count)
        return [_UNWRITTEN] * self._num_assistant_tokens

    def run_assistant(self, scheduler: Scheduler, step: Step) -> None:
        """Write the drafts that `step` has rows for, and keep the assistant's cache up to date."""
        if self.assistant is None:
            return
        for spans in _rounds_of_drafting(step):
            self._write_next_drafts(self.assistant, scheduler.decode_step(spans))
        self.assistant.forward(step)

    def _write_next_drafts(self, assistant: Runner, step: Step) -> None:
        sampled = assistant.sample(assistant.forward(step), SamplerInputs.greedy(len(step.rows)))
        tokens = to_host(sampled.tokens).tolist()
        for row, span in step.spans():
            sequence, token = span.sequence, tokens[row]
            is_valid = 0 <= token < self._vocab_size
            sequence.drafts[span.stop - len(sequence.tokens)] = token if is_valid else 0


def look_up_drafts(ids: list[int], count: int) -> list[int]:
    """Up to `count` tokens that followed the text's last n-gram, when that first came."""
    text = np.array(ids)
    for length in _NGRAM_LENGTHS:
        if length >= len(text):
            continue
        is_match = (sliding_window_view(text[:-1], length) == text[-length:]).all(axis=1)
        if is_match.any():
            following = text[is_match.argmax() + length :][:count]
            is_before_any_image = np.cumsum(following < 0) == 0
            return following[is_before_any_image].tolist()
    return []


def _rounds_of_drafting(step: Step) -> list[list[Span]]:
    """The rows of `step` after which the assistant writes each first draft, each second, ..."""
    rounds: list[list[Span]] = []
    for _, span in step.spans():
        drafts = span.sequence.drafts
        number = span.stop - len(span.sequence.tokens)
        if 0 <= number < len(drafts) and drafts[number] == _UNWRITTEN:
            if number == len(rounds):
                rounds.append([])
            rounds[number].append(span)
    return rounds


def _require_assistant(model: CausalLM, assistant: CausalLM) -> None:
    require_weights(assistant)
    require_language_head(assistant)
    if isinstance(model, Seq2SeqLM) or isinstance(assistant, Seq2SeqLM):
        raise JaxModelsError("An encoder-decoder can't have an assistant_model, nor be one.")
    if assistant.mesh != model.mesh or assistant.rules != model.rules:
        raise JaxModelsError("Load the assistant_model with the same mesh and rules as the model.")
