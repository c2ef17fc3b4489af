"""The `encode` phase: what a prompt holds besides text becomes embeddings, before each prefill.

The result belongs to the sequence, as its `encoded`. An input is encoded only when a chunk first
reaches it, so one that the prefix cache covers never is, and few are in memory at once.

An encoder-decoder's source is encoded whole as its sequence starts, and goes straight to its pages.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxmodels.engine.prompts import IMAGE, PlacedImage, TokenizedPrompt
from jaxmodels.engine.schedule import Step
from jaxmodels.engine.sequence import Sequence
from jaxmodels.errors import JaxModelsError
from jaxmodels.images import unchanged_image
from jaxmodels.layers.image_tokens import ImageTokens, grid_places, shift_after
from jaxmodels.layers.rotary import has_sections
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.vision import VisionLanguageModel


def source_lengths(model: CausalLM) -> tuple[int, ...]:
    """What sources are padded to: powers of two, and for long ones the points between those too."""
    if not isinstance(model, Seq2SeqLM):
        return ()
    longest = model.config.max_source_length
    lengths = [
        32,
        64,
        *(half << shift for shift in range(6, longest.bit_length()) for half in (2, 3)),
    ]
    return tuple(
        sorted({min(model.source_length(length), longest) for length in (*lengths, longest)})
    )


def encoder_rounds(
    step: Step, replicas: int, lengths: tuple[int, ...]
) -> Iterator[tuple[list[Sequence | None], int]]:
    """The runs of the encoder before `step`: a sequence for each replica, and their length."""
    queues = [
        [sequence for sequence in step.to_encode if sequence.replica == replica]
        for replica in range(replicas)
    ]
    for sequences in zip_longest(*queues):
        longest = max(each.request.prompt.source_length for each in sequences if each is not None)
        yield list(sequences), next(length for length in lengths if length >= longest)


def chunks_to_encode(step: Step) -> dict[Sequence, range]:
    """The positions that a prefill computes, for each of its sequences that has images."""
    chunks: dict[Sequence, range] = {}
    for _, span in step.spans():
        if span.sequence.request.prompt.images:
            start = chunks[span.sequence].start if span.sequence in chunks else span.start
            chunks[span.sequence] = range(start, span.stop)
    return chunks


def encode(model: VisionLanguageModel, sequence: Sequence, chunk: range) -> None:
    """Give `sequence` the embeddings that `chunk` needs, and drop those that it has passed."""
    sequence.encoded = {
        position: embedding
        for position, embedding in sequence.encoded.items()
        if position >= chunk.start
    }
    prompt = sequence.request.prompt
    for image in prompt.images:
        overlap = range(max(image.span.start, chunk.start), min(image.span.stop, chunk.stop))
        needed = (position for position in overlap if prompt.ids[position] == IMAGE)
        if any(position not in sequence.encoded for position in needed):
            _encode_image(model, sequence, image)


def image_tokens(model: VisionLanguageModel, step: Step, ids: np.ndarray) -> ImageTokens:
    """For the decoder, in a prefill that has these `ids` and whose images have been encoded."""
    mask = ids == IMAGE
    features = np.zeros((*ids.shape, model.image_depth, model.config.hidden_size), model.dtype)
    places = np.zeros((*ids.shape, 4), np.int32) if has_sections(model.model.rotary) else None
    for row, span in step.spans():
        for column in np.flatnonzero(mask[row]).tolist():
            features[row, column] = span.sequence.encoded[span.start + column]
        if places is not None:
            _write_places(places[row], span.sequence.request.prompt, range(span.start, span.stop))
    ahead = _tokens_ahead(step) if step.sees_ahead else None
    on_the_host: list[Any] = [mask, features, places, ahead]
    return ImageTokens(*on_the_host)


def position_shift(prompt: TokenizedPrompt, start: int) -> int:
    """How far the images that end before the token `start` have moved its position."""
    grids = (
        image.grid
        for image in prompt.images
        if image.grid is not None and _grid_span(prompt, image).stop <= start
    )
    return sum(shift_after(*grid) for grid in grids)


def _tokens_ahead(step: Step) -> np.ndarray:
    """For each token, how many follow it in its bidirectional run."""
    ahead = np.zeros((len(step.rows), step.width), np.int32)
    for row, span in step.spans():
        for run in span.sequence.request.prompt.bidirectional_runs:
            overlap = np.arange(max(run.start, span.start), min(run.stop, span.stop))
            ahead[row, overlap - span.start] = run[-1] - overlap
    return ahead


def _write_places(places: np.ndarray, prompt: TokenizedPrompt, chunk: range) -> None:
    for image in prompt.images:
        assert image.grid is not None
        span = _grid_span(prompt, image)
        overlap = np.arange(max(span.start, chunk.start), min(span.stop, chunk.stop))
        if len(overlap):
            places[overlap - chunk.start] = grid_places(*image.grid)[overlap - span.start]


def _grid_span(prompt: TokenizedPrompt, image: PlacedImage) -> range:
    """Its own tokens, without the markers around them."""
    assert image.grid is not None
    start = prompt.ids.index(IMAGE, image.span.start)
    return range(start, start + image.grid[0] * image.grid[1])


def _encode_image(model: VisionLanguageModel, sequence: Sequence, image: PlacedImage) -> None:
    ids = sequence.request.prompt.ids
    positions = [position for position in image.span if ids[position] == IMAGE]
    try:
        # Other pixels would enter the prefix cache under this image's fingerprint.
        pixels = unchanged_image("It", image.source, image.digest)
        features = model.image_format.encode(model, pixels)
        sequence.encoded.update(zip(positions, features, strict=True))
    except ValueError as error:  # as when its file has gone or changed since
        raise JaxModelsError(f"An image can't be encoded: {error}") from error
