"""How far one request has got: its answer so far, and its place in the cache.

What was asked is in its frozen `Request`. An engine has no other record of it.
"""

import math
from copy import copy
from functools import reduce
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxmodels.engine.chat_reply import ChatReply
from jaxmodels.engine.completion import Completion, FinishReason, Logprob, Update
from jaxmodels.engine.detokenizing import AnswerText
from jaxmodels.engine.prefix_pool import Token
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.engine.requests import Request
from jaxmodels.engine.token_rules import NO_RULES
from jaxmodels.text.replies.parsing import CONTEXT_TOKENS
from jaxmodels.text.replies.pieces import joined_content

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Sequence:
    """A request in progress. The engine appends its tokens, and the scheduler places it.

    Args:
        request: What was asked.
        tokenizer: To make its text, if there is one.
        id: The number in its updates.
        stable_length: Up to this many tokens, keys don't depend on the length of the whole text.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        id: int = 0,
        stable_length: float = math.inf,
    ) -> None:
        self.request = request
        self.root = self  # the one that the engine and the scheduler know. For a beam, its search
        self.id = id
        self.prompt_length = len(request.prompt.ids)
        self.max_length = self.prompt_length + request.max_new_tokens

        # Its prompt, and the answer as far as the host has read it.
        self.tokens: list[Token] = request.prompt.cache_tokens()
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: dict[int, Logprob] = {}  # by position
        self.finish_reason: FinishReason | None = None
        self.constraint = None
        self._text = None
        self._reply = None
        if tokenizer is not None:
            context = _decoding_context(request)
            self._text = AnswerText(tokenizer, context, request.options.stop_strings)
            if request.prompt.chat is not None:
                self._reply = ChatReply(tokenizer, request)
            if request.constraint is not None:
                self.constraint = request.constraint.started(tokenizer)
        self._reported = 0  # how many of the new tokens have been in an update

        self.cached_tokens: int | None = None  # how many the cache had when it first ran
        self.rotary_length = self.prompt_length  # some scalings rotate this many tokens as one text
        self._stable_length = stable_length
        self.forget_cache()

    def forget_cache(self) -> None:
        """As one that is waiting for a new cache, with no step queued. Its answer stays."""
        self.pending = 0  # tokens that queued steps sample, and that the host has yet to read
        self.pending_row = 0  # the row of the last step that samples the newest of those
        self.drafts: list[int] = []  # guesses at the next tokens, which a queued step checks
        self.computed = 0  # how many tokens the cache holds, once the queued steps have run
        self.replica: int | None = None  # where it runs, or None while it waits
        self.encoded: dict[int, np.ndarray] = {}  # the embeddings of images' tokens, by position

        self.pages: dict[int, list[int]] = {}  # by window
        self.first_page: dict[int, int] = {}  # by window: how many have slid out before those
        self.published_pages = 0
        self.digests: list[bytes] = []  # of all that comes before each page
        self.state_slots: dict[int, int] = {}  # by how many tokens the state in each has seen
        self.snapshot_lengths: list[int] = []  # after how many tokens to publish its state
        self.source_pages: list[int] = []
        # The pages, by window, that its last ones must be copies of before it writes to them.
        self.pages_to_copy: dict[int, int] = {}
        self.beams: list[Sequence] = []  # if it is a search, and is past its prompt

    def fork(self) -> "Sequence":
        """A beam that stands where this sequence does. It has no share of the pages yet."""
        beam = Sequence.__new__(Sequence)
        vars(beam).update(vars(self), pending=0, beams=[], digests=copy(self.digests))
        return beam

    # For the scheduler

    @property
    def length(self) -> int:
        """How many tokens it has, with those that the host has yet to read."""
        return len(self.tokens) + self.pending

    @property
    def known_computed(self) -> int:
        """How many of the computed tokens the host knows, and so can publish."""
        return min(self.computed, len(self.tokens))

    @property
    def is_decoding(self) -> bool:
        """Whether its prompt is done, and only its newest token isn't in the cache."""
        return self.prompt_length <= self.computed == self.length - 1

    @property
    def can_decode(self) -> bool:
        """Whether the next decode step is for it."""
        return self.is_decoding and self.length < self.max_length

    @property
    def rows(self) -> list["Sequence"]:
        """What a decode step has a row for: itself, or its beams."""
        return self.beams or [self]

    @property
    def max_rows(self) -> int:
        return self.request.options.beams.num_beams

    @property
    def is_search(self) -> bool:
        return self.max_rows > 1

    @property
    def reuses_prefix(self) -> bool:
        """The cache holds no logits, so a prompt that is to be scored is computed whole."""
        return not self.request.options.prompt_logprobs

    @property
    def salt(self) -> bytes:
        """Whatever its cache depends on besides its tokens."""
        rotation = 0 if self.rotary_length <= self._stable_length else self.rotary_length
        request, source = self.request, self.request.prompt.source
        digest = None if source is None else source.digest
        return repr((request.options.adapter, rotation, request.cache_salt, digest)).encode()

    def renew_rotation(self, length: int) -> None:
        """While it waits: from now on, its first `length` tokens are rotated as one text."""
        self.rotary_length = length
        self.digests = []

    def skip_unread_rows(self) -> None:
        """The device has left a multi-step decode early, just after running its last token."""
        if self.computed in self.state_slots:
            self.state_slots[self.known_computed] = self.state_slots.pop(self.computed)
        self.computed = self.known_computed

    # Its answer

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def new_ids(self, start: int = 0) -> list[int]:
        """The answer's tokens, from its `start`-th on."""
        return cast(list[int], self.tokens[self.prompt_length + start :])

    @property
    def tokens_foreseen(self) -> int:
        """How many tokens the device may sample before the host must see them, to mask the next."""
        if self.constraint is not None or self.request.options.rules.need_the_last_token:
            return 1
        foreseen = None if self._reply is None else self._reply.tokens_foreseen
        return self.max_length if foreseen is None else foreseen

    def allowed_tokens(self, number: int, vocab_size: int) -> np.ndarray | None:
        """A bit for each token that may be the answer's `number`-th, or None if any may."""
        options = self.request.options
        masks = []  # from the one that counts most
        if self.constraint is not None:
            masks.append(self.constraint.allowed(options.sampling.eos_ids))
        forced = options.rules.forced(self.prompt_length + number, self.max_length)
        if self._reply is not None and self._reply.forced_token is not None:
            forced = forced or (self._reply.forced_token,)
        if forced:
            is_forced = np.zeros(vocab_size, bool)
            is_forced[list(forced)] = True
            masks.append(np.packbits(is_forced, bitorder="little"))
        may_end = self.constraint is not None or self._may_end(number)
        if options.rules != NO_RULES or not may_end:
            is_allowed = np.ones(vocab_size, bool)
            is_allowed[options.ending_ids] = may_end
            options.rules.restrict(is_allowed, self.request.prompt.ids, self.new_ids(), number)
            masks.append(np.packbits(is_allowed, bitorder="little"))
        # One that would leave nothing gives way, as a forced token may to a grammar.
        return reduce(lambda a, b: both if (both := a & b).any() else a, masks) if masks else None

    def _may_end(self, num_tokens: int) -> bool:
        """Whether the answer is long enough once there are that many new tokens."""
        minimum = self.request.options.sampling.min_new_tokens
        if self._reply is None or not minimum:
            return num_tokens >= minimum
        return num_tokens - self._reply.tokens_before_answer >= minimum

    def append(self, token: int, logprob: Logprob | None = None) -> None:
        """Take the next pending token. It may set `finish_reason`."""
        is_eos = token in self.request.options.sampling.eos_ids
        ends_grammar = not is_eos and self.constraint is not None and self.constraint.advance(token)
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        self._settle_pending(token)

        is_at_limit = len(self.tokens) == self.max_length
        if is_at_limit and self.request.options.rules.forced_eos_token_id:
            self.finish_reason = "length"
        elif token in self.request.options.stop_ids:
            self.finish_reason = "stop"
        elif is_eos or ends_grammar:
            self.finish_reason = "eos"
        elif is_at_limit:
            self.finish_reason = "length"
        self._extend_text(None if is_eos else token)

    def _settle_pending(self, token: int) -> None:
        if self.drafts and self.drafts[0] == token:
            # The step has run that draft too, and so has already sampled the token after it.
            self.drafts = self.drafts[1:]
            self.computed += 1
        else:
            self.drafts = []
            self.pending -= 1

    def _extend_text(self, token: int | None) -> None:
        text, reply = self._text, self._reply
        if text is None:
            return
        new_text = text.add(token)
        if reply is not None and token is not None:
            reply.add(token, new_text)
        last_text = "" if self.finish_reason is None else text.flush()

        if self.request.options.stop_strings and self._may_end(self.answer_length - 1):
            text.cut_at_stop_string((lambda stop: 0) if reply is None else reply.earliest_start)
        if text.stop_string is not None:
            self.finish_reason = "stop"
        if reply is None:
            return
        if self.finish_reason is not None:
            reply.finish(len(text.text), last_text)
        elif self.request.options.stop_strings:
            reply.settle(text.certain_length(is_last=False))

    @property
    def _text_is_content(self) -> bool:
        """A schema promises that the text is JSON, so any thought is left out of it."""
        return self._reply is not None and self.request.options.json_schema is not None

    def take_update(self) -> Update:
        """All that is new since the last call."""
        start, self._reported = self._reported, self.answer_length
        is_last = self.finish_reason is not None
        logprobs = self.logprobs[start:] if self.request.options.sampling.logprobs else None
        text = "" if self._text is None else self._text.take_certain(is_last=is_last)
        pieces = [] if self._reply is None else self._reply.parser.take_pieces()
        if self._text_is_content:
            text = joined_content(pieces)
        return Update(
            id=self.id,
            token_ids=self.new_ids(start),
            text=text,
            pieces=pieces,
            logprobs=_values(logprobs),
            top_logprobs=self._top(logprobs),
            completion=self.completion() if is_last else None,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        options = self.request.options
        logprobs = self.logprobs if options.sampling.logprobs else None
        prompt_logprobs = None
        if options.prompt_logprobs:
            prompt_logprobs = [logprob for _, logprob in sorted(self.prompt_logprobs.items())]
        message = None if self._reply is None else self._reply.parser.message()
        text = None if self._text is None else self._text.text
        return Completion(
            text=message["content"] if message and self._text_is_content else text,
            token_ids=self.new_ids(),
            finish_reason=self.finish_reason,
            logprobs=_values(logprobs),
            prompt_tokens=self.request.prompt.given_length,
            cached_tokens=self.cached_tokens or 0,
            message=message,
            reasoning_tokens=0 if self._reply is None else self._reply.reasoning_tokens,
            stop_string=self._stop_string(),
            top_logprobs=self._top(logprobs),
            prompt_logprobs=_values(prompt_logprobs),
            prompt_top_logprobs=self._top(prompt_logprobs),
        )

    def _top(self, logprobs: list[Logprob] | None) -> list[dict[int, float]] | None:
        if logprobs is None or not self.request.options.top_logprobs:
            return None
        return [logprob.top for logprob in logprobs]

    def _stop_string(self) -> str | None:
        in_text = None if self._text is None else self._text.stop_string
        return self.request.options.stop_ids.get(self.new_ids()[-1], in_text)


def _values(logprobs: list[Logprob] | None) -> list[float] | None:
    return None if logprobs is None else [logprob.value for logprob in logprobs]


def _decoding_context(request: Request) -> list[int]:
    """SentencePiece drops the space before a first token, which a continued text needs."""
    if not request.continues:
        return []
    return [id for id in request.prompt.ids[-CONTEXT_TOKENS:] if id != IMAGE]
