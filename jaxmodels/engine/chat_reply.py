"""A chat's reply while it is generated: its pieces, where its thought ends, and that one's budget.

Stop strings and `min_new_tokens` are about the answer, so they count only after the thought.
"""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.engine.requests import Request
from jaxmodels.text.decoding import special_tokens
from jaxmodels.text.replies.marks import leading_space
from jaxmodels.text.replies.parsing import reply_parser
from jaxmodels.text.replies.reading import FormatParser, Phase

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _Decoded(NamedTuple):
    token: int
    text: str
    end: int  # of that text, in the whole reply's


class ChatReply:
    """Call `add` with each token, and then `settle` with how much of the text is certain."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", request: Request) -> None:
        chat = request.prompt.chat
        assert chat is not None
        self.reasoning_tokens = 0
        self.tokens_before_answer = 0  # the thought, and the layout that follows it
        self._request = request
        self._thought_closing = chat.format.spelled_thought.closing.strip()
        self._num_tokens = 0
        self._length = 0  # of the text
        self._answer_start = 0  # in the text

        self.parser = reply_parser(tokenizer, chat, has_grammar=request.constraint is not None)
        # The parser must never see the start of a stop string, so it gets only certain text. And
        # under a response template it may look far ahead. But where the thought ends must be known
        # at once, so in those cases a second parser scouts for that.
        self._unsettled: deque[_Decoded] = deque()
        if isinstance(self.parser, FormatParser) and not request.options.stop_strings:
            self._scout = self.parser
        else:
            self._scout = FormatParser(chat.format, None, chat.prompted, chat.continued)
        if request.options.stop_strings:
            self._special_ids = set(special_tokens(tokenizer).values())

        self._forced: deque[int] | None = None  # the rest of a closing that the budget has begun
        self._enforce_budget()

    @property
    def is_before_answer(self) -> bool:
        return self._scout.phase in (Phase.THOUGHT, Phase.GAP)

    @property
    def forced_token(self) -> int | None:
        """The one that must come next, to close a thought that has used up its budget."""
        return self._forced[0] if self._forced else None

    @property
    def tokens_foreseen(self) -> int | None:
        """How many tokens may be sampled before the host must look again. None for any number."""
        if self._scout.phase is Phase.ANSWER and not self._forced:
            return None
        if self._request.options.sampling.min_new_tokens:
            return 1
        budget = self._request.thinking_budget
        return None if budget is None else max(1, budget - self._num_tokens)

    def earliest_start(self, stop_string: str) -> int:
        """One that holds the thought's own closing is meant to stop there."""
        return 0 if self._thought_closing in stop_string else self._answer_start

    def add(self, token: int, text: str) -> None:
        was_thinking = self._scout.phase is Phase.THOUGHT
        was_before_answer = self.is_before_answer
        start = self._length
        self._num_tokens += 1
        self._length += len(text)
        self._scout.add(token, text)
        if self._request.options.stop_strings:
            self._unsettled.append(_Decoded(token, text, self._length))
        elif self._scout is not self.parser:
            self.parser.add(token, text)

        if was_thinking or self._scout.phase is Phase.THOUGHT:
            self.reasoning_tokens += 1
        if self.is_before_answer:
            self.tokens_before_answer = self._num_tokens
            self._answer_start = self._length
        elif was_before_answer:
            self._answer_start = start + len(leading_space(text))

        if self._forced and self._forced[0] == token:
            self._forced.popleft()
        self._enforce_budget()

    def settle(self, certain_length: int) -> None:
        """Parse the tokens whose text is certain. Those of half a character wait for the rest."""
        count = 0
        for index, decoded in enumerate(self._unsettled, 1):
            if decoded.end > certain_length:
                break
            if decoded.text or decoded.token in self._special_ids:
                count = index
        for _ in range(count):
            token, text, _ = self._unsettled.popleft()
            self.parser.add(token, text)

    def finish(self, length: int, last_text: str) -> None:
        """The text has that `length` in the end. `last_text` is what came after the last token."""
        if length >= self._length:
            for token, text, _ in self._unsettled:
                self.parser.add(token, text)
            self.parser.finish(last_text[: length - self._length])
            return
        self.settle(length)
        cut_token = next(decoded for decoded in self._unsettled if decoded.end > length)
        self.parser.add_text(cut_token.text[: length - cut_token.end])
        self.parser.finish()

    def _enforce_budget(self) -> None:
        budget = self._request.thinking_budget
        if self._scout.phase is not Phase.THOUGHT:
            self._forced = None
        elif self._forced is None and budget is not None and self._num_tokens >= budget:
            self._forced = deque(self._request.thought_closing_ids)
