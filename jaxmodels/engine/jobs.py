"""A request while an engine has it: its place in the cache, its text, and its grammar."""

from itertools import islice
from typing import Any

import numpy as np

from jaxmodels.engine.choosing import Choice
from jaxmodels.engine.completion import Logprob, Row
from jaxmodels.engine.failures import NotFinite, on_error
from jaxmodels.engine.kv_memory import Sequence
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.engine.requests import Request
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.decoder import stable_length
from jaxmodels.sharding.hosts import to_host


class Job(Sequence):
    """`adapter` counts from 1, and is 0 for the base model."""

    def __init__(self, id: int, request: Request, adapter: int, model: Any, tokenizer: Any) -> None:
        ids, options = request.prompt.ids, request.options
        self.id, self.request, self.adapter, self.model = id, request, adapter, model
        self.row = Row(request, tokenizer)
        self.choice = Choice.of(options, request.place, len(ids))
        self.constraint = request.constraint and request.constraint.started(tokenizer)
        self.rotary_length = len(ids)  # with which some scalings turn all the tokens up to there
        self.source_row = 0  # which row of the last step chooses its pending token
        self.image_error: Exception | None = None
        self._image_tokens: dict[int, np.ndarray] = {}  # by position

        contents: list[Any] = list(ids)
        for _, span, own in request.prompt.images:
            contents[span.start : span.stop] = [own if ids[at] == IMAGE else ids[at] for at in span]
        super().__init__(
            contents, len(ids) + request.limit, self._salt(), not options.prompt_logprobs
        )

    def start_again(self) -> None:
        """As a sequence that has no pages, with the tokens that its text has so far."""
        tokens, cached = self.tokens[: self.prompt_length], self.cached
        super().__init__(tokens, self.end, self._salt(), self.reuses_prefix, cached=cached)
        self.tokens += self.row.token_ids

    def renew_rotation(self, length: int) -> None:
        """For a job that is waiting. It will turn its first `length` tokens as one text."""
        self.rotary_length = length
        self.salt, self.digests = self._salt(), []

    @property
    def foreseeable(self) -> int:
        """How many tokens the device may choose before the host has to look at them."""
        if self.constraint is not None:
            return 1
        count, limit = self.end - self.length, self.model.model.cache_expires_at
        if self.request.options.stop_strings:  # those after a stop are wasted
            count = min(count, 1 + len(self.row.token_ids) // 8)
        return min(count, limit + 1 - self.length) if limit and self.length <= limit else count

    def allowed(self, step: int) -> np.ndarray | None:
        """A bit for each token that may be the `step`-th new one, or None if any may."""
        sampling = self.request.options.sampling
        if self.constraint is not None:
            return self.constraint.allowed(sampling.eos_token_id)
        if step >= sampling.min_new_tokens:
            return None
        is_allowed = np.ones(self.model.config.vocab_size, bool)
        is_allowed[self.request.options.ending_ids] = False
        return np.packbits(is_allowed, bitorder="little")

    def accept(self, token: int, logprob: Logprob | None) -> None:
        if token < 0:
            raise NotFinite
        is_eos = token in self.request.options.sampling.eos_token_id
        is_complete = self.constraint is not None and not is_eos and self.constraint.advance(token)
        self.row.cached_tokens = self.cached or 0
        self.row.append(token, logprob, is_complete=is_complete)
        self.append(token)

    def image_token(self, position: int) -> np.ndarray | float:
        """An image is encoded when it is first needed. If that fails, its NaN ends this job."""
        if position not in self._image_tokens and self.image_error is None:
            ids, images, _ = self.request.prompt
            source, span, _ = next(each for each in images if position in each.span)
            places = [at for at in span if ids[at] == IMAGE]
            with on_error(self._keep_image_error):
                self._image_tokens = dict(zip(places, self._encoded(source), strict=True))
        return self._image_tokens.get(position, np.nan)

    def _keep_image_error(self, error: Exception) -> None:
        if isinstance(error, ValueError):  # as when its file has gone or changed since
            error = JaxModelsError(f"An image can't be encoded: {error}")
        self.image_error = error

    def _encoded(self, source: Any) -> np.ndarray:
        """A fixed few tiles at a time, so that the encoder compiles once."""
        model, tokens = self.model, []
        tiles, count = iter(model.preprocess_images([source])), model.layout.shards("batch")
        while some := list(islice(tiles, count)):
            pixels = np.resize(some, (count, *some[0].shape))
            tokens += list(to_host(model.embed_images(pixels))[: len(some)])
        return np.concatenate(tokens)

    def _salt(self) -> bytes:
        is_stable = self.rotary_length <= stable_length(self.model.model)
        rotation = 0 if is_stable else self.rotary_length
        return repr((self.adapter, rotation, self.request.cache_salt)).encode()
