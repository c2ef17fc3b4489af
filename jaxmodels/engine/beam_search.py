"""Beam search, with transformers' scores and its rules for stopping.

A search is one request, and one entry in the scheduler. Its prompt is computed once. From then on
its *beams* take a row each in every decode step, and the sampler gives each its best next tokens.
The best of all those become the next beams, which share the pages of the ones that they continue.

A search that loses its cache begins again from its prompt. It has reported nothing by then.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmodels.engine.completion import Logprob, Update
from jaxmodels.engine.requests import Request
from jaxmodels.engine.sequence import Sequence
from jaxmodels.errors import JaxModelsError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Candidate(NamedTuple):
    """A beam with one more token."""

    score: np.float32  # the sum of its log-probabilities, after any penalties
    beam: Sequence
    token: int
    logprob: float  # of that token, under the model


class _Answer(NamedTuple):
    score: np.float32  # after the length penalty
    ids: list[int]
    logprobs: list[Logprob]


class BeamSearch(Sequence):
    """As a sequence it has only the prompt, and always awaits the token after that."""

    def __init__(
        self,
        request: Request,
        tokenizer: "PreTrainedTokenizerBase | None",
        *,
        id: int,
        stable_length: float,
    ) -> None:
        super().__init__(request, id=id, stable_length=stable_length)  # beams have no text
        self._tokenizer = tokenizer
        self._settings = request.options.beams

    def forget_cache(self) -> None:
        super().forget_cache()
        self._scores: dict[Sequence, np.float32] = {self: np.float32(0)}  # of those yet to offer
        self._candidates: list[Candidate] = []
        self._answers: list[_Answer] = []  # the best first

    @property
    def can_decode(self) -> bool:
        return bool(self.beams) and not self._candidates and not self.beams[0].pending

    def offer(
        self, beam: Sequence, ids: list[int], scores: np.ndarray, logprobs: list[float]
    ) -> None:
        """Take the best tokens after one beam, or at first after the prompt."""
        so_far = self._scores.pop(beam)
        is_forced = self.request.options.rules.forced(len(beam.tokens), self.max_length)
        for token, score, logprob in zip(ids, scores, logprobs, strict=True):
            if score > -np.inf:
                total = so_far if is_forced else so_far + score
                self._candidates.append(Candidate(total, beam, token, logprob))

    @property
    def has_all_offers(self) -> bool:
        return not self._scores

    def choose(self) -> dict[Sequence, Sequence]:
        """The next beams, each with the one that it continues. None if the search is over."""
        count = self._settings.num_beams
        candidates = sorted(self._candidates, key=lambda candidate: -candidate.score)
        self._candidates = []
        answers = [self._answer(best) for best in candidates[:count] if self._ends(best)]
        self._answers = sorted(self._answers + answers, key=lambda answer: -answer.score)[:count]

        going_on = [candidate for candidate in candidates if not self._ends(candidate)][:count]
        if not going_on or not self._may_improve(going_on[0]):
            return {}
        parents = {_extended(candidate): candidate.beam for candidate in going_on}
        self._scores = dict(zip(parents, (each.score for each in going_on), strict=True))
        return parents

    def take_update(self) -> Update:
        """Its only one, with the best answer and those that came next."""
        if not self._answers:
            raise JaxModelsError("The options rule out every token, so no beam could go on.")
        best, *others = map(self._replayed, self._answers)
        assert best.completion is not None
        runners_up = [other.completion for other in others if other.completion is not None]
        return replace(best, completion=replace(best.completion, runners_up=runners_up))

    def _ends(self, candidate: Candidate) -> bool:
        is_last = len(candidate.beam.tokens) + 1 == self.max_length
        return is_last or candidate.token in self.request.options.ending_ids

    def _answer(self, candidate: Candidate) -> _Answer:
        beam = _extended(candidate)
        score = self._penalized(candidate.score, beam.answer_length)
        return _Answer(score, beam.new_ids(), beam.logprobs)

    def _may_improve(self, best: Candidate) -> bool:
        """Whether a beam could yet beat an answer. Unless told "never", this only guesses."""
        settings = self._settings
        if len(self._answers) < settings.num_beams:
            return True
        if settings.early_stopping is True:
            return False
        length = best.beam.answer_length + 1
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self.request.max_new_tokens
        return bool(self._penalized(best.score, length) > self._answers[-1].score)

    def _penalized(self, score: np.float32, length: int) -> np.float32:
        return score / np.float32(length**self._settings.length_penalty)

    def _replayed(self, answer: _Answer) -> Update:
        """As if its tokens had been sampled, so that its text is made as any other's."""
        sequence = Sequence(self.request, self._tokenizer, id=self.id)
        sequence.cached_tokens = self.cached_tokens
        for token, logprob in zip(answer.ids, answer.logprobs, strict=True):
            sequence.append(token, logprob)
        update = sequence.take_update()
        assert update.completion is not None
        return replace(
            update, completion=replace(update.completion, beam_score=float(answer.score))
        )


def _extended(candidate: Candidate) -> Sequence:
    """A beam that has no memory yet. The scheduler gives it a share of its parent's."""
    parent = candidate.beam
    beam = parent.fork()
    beam.tokens = [*parent.tokens, candidate.token]
    beam.logprobs = [*parent.logprobs, Logprob(candidate.logprob, {})]
    return beam
