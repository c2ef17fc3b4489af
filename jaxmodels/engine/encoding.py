"""The `encode` phase: what a prompt holds besides text becomes embeddings, before each prefill.

The result belongs to the sequence, as its `encoded`. An input is encoded only when a chunk first
reaches it, so one that the prefix cache covers never is, and few are in memory at once.
"""

from jaxmodels.engine.prompts import IMAGE, PlacedImage
from jaxmodels.engine.schedule import Step
from jaxmodels.engine.sequence import Sequence
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.vision import VisionLanguageModel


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


def _encode_image(model: VisionLanguageModel, sequence: Sequence, image: PlacedImage) -> None:
    ids = sequence.request.prompt.ids
    positions = [position for position in image.span if ids[position] == IMAGE]
    try:
        sequence.encoded.update(zip(positions, model.encode(image.source), strict=True))
    except ValueError as error:  # as when its file has gone or changed since
        raise JaxModelsError(f"An image can't be encoded: {error}") from error
