"""Which tokens may come next, by the rules that transformers has as logits processors.

The host works them out as a mask, which the sampler applies as it does a grammar's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Timestamps(NamedTuple):
    """A speech model's: each piece of text stands between two, and they never go back.

    The sampler has one more rule, since that needs the logits: if the timestamps together are
    likelier than every other token, it takes one of them.
    """

    first: int  # the id for no time passed. All the later ids are timestamps too
    first_special: int  # the ids below this are text
    latest_start: int | None  # how many steps into a window the first timestamp may be

    def restrict(self, is_allowed: np.ndarray, answer: Sequence[int]) -> None:
        is_allowed[self.first - 1] = False  # which says that there are no timestamps
        if not answer:
            is_allowed[: self.first] = False
            if self.latest_start is not None:
                is_allowed[self.first + self.latest_start + 1 :] = False
            return
        latest = max(answer)
        has_closed_a_piece = len(answer) > 1 and answer[-2] < self.first <= answer[-1]
        if has_closed_a_piece:  # the next may open at the same time
            is_allowed[: self.first_special] = False
            is_allowed[self.first : latest] = False
        elif answer[-1] >= self.first:
            is_allowed[self.first :] = False
        else:
            is_allowed[self.first : latest + 1] = False


@dataclass(frozen=True, kw_only=True)
class TokenRules:
    """The options of these names. `jm.Generator` says what each means."""

    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    timestamps: Timestamps | None = None

    @property
    def need_the_last_token(self) -> bool:
        """If not, masks can be made for tokens that are several steps ahead."""
        return self.no_repeat_ngram_size > 0 or self.timestamps is not None

    def forced(self, length: int, max_length: int) -> tuple[int, ...]:
        """The only ids that may follow `length` tokens, the prompt's included, or else none."""
        if self.forced_eos_token_id and length == max_length - 1:
            return self.forced_eos_token_id
        return self.forced_bos_token_id if length == 1 else ()

    def restrict(
        self, is_allowed: np.ndarray, prompt: list[int], answer: list[int], number: int
    ) -> None:
        """Rule out what may not be the answer's `number`-th token."""
        is_allowed[list(self.suppress_tokens)] = False
        first_free = 1 if self.forced_bos_token_id and len(prompt) == 1 else 0
        if number == first_free:
            is_allowed[list(self.begin_suppress_tokens)] = False
        if self.no_repeat_ngram_size:
            is_allowed[_repeats(prompt + answer, self.no_repeat_ngram_size)] = False
        if self.timestamps is not None:
            self.timestamps.restrict(is_allowed, answer)


NO_RULES = TokenRules()


def _repeats(ids: list[int], size: int) -> np.ndarray:
    """The tokens that would complete an n-gram which the text has already."""
    if len(ids) < size:
        return np.zeros(0, int)
    ngrams = sliding_window_view(np.array(ids), size)
    endings = ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]
    return endings[endings >= 0]  # an image's tokens have no ids
