"""Requests that are answered by a script in place of a model."""

import numpy as np

import jaxmodels as jm
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.engine.sequence import Sequence
from jaxmodels.text.replies.pieces import joined
from tests.common import SIZES
from tests.text.templates import user

VOCAB_SIZE = 512
CONFIG = jm.LlamaConfig(**SIZES | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 2**15})
MODEL = jm.LlamaForCausalLM(CONFIG, rngs=None)


def ids_of(tokenizer, text):
    """As they would follow a prompt, so with no space put before them."""
    return tokenizer.encode("<s>" + text, add_special_tokens=False)[1:]


def started(tokenizer, messages=None, **options):
    options.setdefault("max_new_tokens", 2000)
    (request,) = RequestBuilder(MODEL, tokenizer).prepare([messages or [user("Rome?")]], options)
    return Sequence(request, tokenizer)


def allowed_ids(sequence):
    mask = sequence.allowed_tokens(sequence.answer_length, VOCAB_SIZE)
    if mask is None:
        return np.arange(VOCAB_SIZE)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little"))


def answered(sequence, choose):
    """Its completion, after a check that its updates join to that."""
    updates = []
    while sequence.finish_reason is None:
        sequence.append(int(choose(allowed_ids(sequence))))
        updates.append(sequence.take_update())
    completion = updates[-1].completion
    assert "".join(update.text for update in updates) == completion.text
    if not sequence.request.continues:
        pieces = [piece for update in updates for piece in update.pieces]
        assert joined(pieces).items() <= completion.message.items()
    return completion


class NotAllowed(Exception):
    """Its argument is the text that had been allowed."""


def scripted(tokenizer, text, messages=None, **options):
    """The completion of a model that writes `text`, in whichever tokens are allowed for it."""
    sequence, script = started(tokenizer, messages, **options), ids_of(tokenizer, text)

    def choose(allowed):
        if script[0] not in allowed:
            spelled = tokenizer.convert_ids_to_tokens(script[0])
            if len(spelled) == 1 or spelled in tokenizer.get_added_vocab():
                raise NotAllowed(tokenizer.decode(sequence.new_ids()))
            script[:1] = tokenizer.convert_tokens_to_ids(list(spelled))
            return choose(allowed)
        return script.pop(0)

    return answered(sequence, choose)


def random_reply(tokenizer, seed, **options):
    """As a model would write it that draws from whatever is allowed, and likes to get done."""
    rng = np.random.default_rng(seed)
    weights = np.full(VOCAB_SIZE, 1e-9)
    weights[: len(tokenizer)] = 1
    weights[list(tokenizer.get_added_vocab().values())] = 30
    weights[tokenizer.convert_tokens_to_ids(list("\"'<>]}),"))] = 30
    return answered(
        started(tokenizer, **options),
        lambda allowed: rng.choice(allowed, p=weights[allowed] / weights[allowed].sum()),
    )
