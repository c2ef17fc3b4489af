"""`jm.verify`: a model on its mesh, held against transformers layer by layer.

It compares what goes into and comes out of each block, so it needs to know nothing of what is in
one. Generation is then checked through the engine, which covers the state that the layers keep.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import numpy as np

from jaxmodels.analysis.verifying.checks import check_collectives, check_greedy, check_replicas
from jaxmodels.analysis.verifying.encoder_decoder import Sample
from jaxmodels.analysis.verifying.quantized import rounded_reference, without_rounded_activations
from jaxmodels.analysis.verifying.reference import (
    ReferenceOutput,
    ReferenceSource,
    open_reference,
    run_encoder_decoder,
    run_reference,
)
from jaxmodels.analysis.verifying.result import Check, Verification
from jaxmodels.analysis.verifying.routing import FollowingReference
from jaxmodels.analysis.verifying.text import checked_text, edges
from jaxmodels.errors import JaxModelsError, is_number, require_int
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.base import Model, require_weights
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.summary import mesh_label
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.hosts import to_host

if TYPE_CHECKING:
    from transformers import PreTrainedModel

T = TypeVar("T")

# On SmolLM2, transformers' own bfloat16 is 0.26 from its float32. float16 has three more bits.
_TOLERANCES = {"float32": 2e-4, "float16": 0.06, "bfloat16": 0.5}
_HEADS = (
    "pooler_output",
    "logits",
    "prediction_logits",
    "seq_relationship_logits",
    "start_logits",
    "end_logits",
)
_TOKENS_AT_ONCE = 256  # that are compared. A long text's logits take gigabytes


def verify(
    model: Model,
    reference: ReferenceSource,
    input_ids: Sequence[int] | None = None,
    *,
    max_new_tokens: int = 16,
    tolerance: float | None = None,
    revision: str | None = None,
) -> Verification:
    """Run a model on its mesh beside transformers, and compare them. This needs torch.

    Args:
        model: From `jm.load`, or of your own architecture.
        reference: The hub name or folder that it came from, or a transformers model. For a
            quantized checkpoint that transformers can't decode here, give the unquantized one.
        input_ids: One row of tokens to run. By default, random ones: more than any of the model's
            windows and chunks of up to 4,096 tokens, if its positions allow.
        max_new_tokens: How many greedy tokens to compare, for a language model.
        tolerance: For the relative errors. By default, one that suits the model's dtype.
        revision: Of `reference` on the hub.
    """
    require_weights(model)
    ids = check_request(model, input_ids, max_new_tokens, tolerance)
    if tolerance is None:
        tolerance = _TOLERANCES[model.dtype.name]
    opened = open_reference(reference, model, revision)
    checks = {}
    if schemes_of(model):
        opened, checks["weights"] = rounded_reference(model, opened)
        model = without_rounded_activations(model)
    with exact_activations():
        return _compare(model, opened, ids, max_new_tokens, tolerance, checks)


def _compare(
    model: Model,
    opened: "PreTrainedModel",
    ids: list[int],
    max_new_tokens: int,
    tolerance: float,
    checks: dict[str, Check],
) -> Verification:
    """`checks` has those that were made already."""
    following = FollowingReference(opened, model, tolerance)
    batch = np.tile(ids, (model.layout.shards("batch"), 1))  # so that every replica is checked
    read: Callable[[list[int]], ReferenceOutput] = following
    arguments: tuple[np.ndarray | None, ...] = (batch,)
    source = None
    if isinstance(model, EncoderDecoder):
        sample = Sample.of(model, ids)
        read = partial(run_encoder_decoder, opened, sample.source)
        arguments, ids, source = sample.batch(len(batch)), sample.target, sample.prompt
    pairs = _paired(model(*arguments, output_hidden_states=True), read(ids))
    if isinstance(model, VisionLanguageModel):
        before_layers, after_layers = _image_pairs(model, opened, len(batch))
        pairs = before_layers | pairs | after_layers
    errors = {name: pair.relative_error() for name, pair in pairs.items()}
    diverging = [name for name, error in errors.items() if not error <= tolerance]

    checks |= {
        "layers": _check_layers(errors, diverging, tolerance),
        "replicas": check_replicas(model, {name: pair.actual for name, pair in pairs.items()}),
        "collectives": check_collectives(model, batch),
    }
    if following.choices:
        checks["routing"] = following.check()
    if isinstance(model, CausalLM):
        logit_error = None if diverging else pairs["logits"].absolute_error()
        pairs.clear()  # to free the logits before the reference makes more
        checks["greedy text"] = check_greedy(
            model,
            read,
            ids,
            max_new_tokens,
            logit_error=logit_error,
            tolerance=tolerance,
            source=source,
        )
    return Verification(
        name=f"{type(model).__name__} in {model.dtype} on {mesh_label(model.mesh)}",
        length=len(ids),
        longest_edge=max(edges(model, max_new_tokens), default=0),
        errors=errors,
        tolerance=tolerance,
        first_divergence=diverging[0] if diverging else None,
        checks=checks,
    )


def check_request(
    model: Model, input_ids: Sequence[int] | None, max_new_tokens: int, tolerance: float | None
) -> list[int]:
    """The ids to run. This needs no weights."""
    if lora_layers(model):
        raise JaxModelsError(
            "transformers has no LoRA. Merge it, save that, and verify the result."
        )
    if model.checkpoint_names.why_not_portable(model.config) is not None:
        raise JaxModelsError("transformers has no model like this one, so there is no reference.")
    if isinstance(model, CausalLM):
        require_language_head(model)
    require_int("max_new_tokens", max_new_tokens, 1)
    if not (tolerance is None or is_number(tolerance, 0)):
        raise JaxModelsError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    return checked_text(model, input_ids, max_new_tokens)


class _Pair(NamedTuple):
    """One activation, from the model and from the reference."""

    actual: jax.Array  # with a row for each data-parallel replica
    expected: np.ndarray  # of one row

    def relative_error(self) -> float:
        """The largest of any token. A few tokens' vectors are far longer than all the others."""
        errors = []
        for actual, expected in self._pieces():
            lengths = np.linalg.norm(expected, axis=-1)
            if expected.shape[-1] < 8:  # a classifier's score may be near zero, and is no fault
                lengths = np.maximum(lengths, 1)
            errors.append(np.max(np.linalg.norm(actual - expected, axis=-1) / (lengths + 1e-30)))
        return float(np.max(errors))

    def absolute_error(self) -> float:
        return float(max(np.abs(actual - expected).max() for actual, expected in self._pieces()))

    def _pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        expected = np.atleast_2d(self.expected)
        for row in to_host(self.actual).reshape(-1, *expected.shape):
            for start in range(0, len(expected), _TOKENS_AT_ONCE):
                tokens = slice(start, start + _TOKENS_AT_ONCE)
                yield row[tokens].astype(np.float32), expected[tokens]


def _paired(output: Output, reference_output: ReferenceOutput) -> dict[str, _Pair]:
    """The activations to compare, by name and in order."""
    actual = _by_layer(output.encoder_hidden_states, "encoder.")
    actual |= _by_layer(output.hidden_states or output.decoder_hidden_states)
    expected = _by_layer(reference_output.encoder_hidden_states, "encoder.")
    expected |= _by_layer(reference_output.hidden_states)
    for name in _HEADS:  # a head that only the reference has is no matter
        if getattr(output, name, None) is None:
            continue
        if name in reference_output.heads:
            expected[name] = reference_output.heads[name]
        elif name == "pooler_output":  # which transformers' heads don't pass on
            continue
        actual[name] = getattr(output, name)

    actual_shapes = {name: array.shape[1:] for name, array in actual.items()}
    if actual_shapes != {name: array.shape for name, array in expected.items()}:
        raise JaxModelsError(
            "The reference has other sizes or another head than the model. Pass its source."
        )
    return {name: _Pair(actual[name], expected[name]) for name in actual}


def _by_layer(hidden_states: Sequence[T] | None, prefix: str = "") -> dict[str, T]:
    return {
        prefix + (f"layers.{number}" if number >= 0 else "embeddings"): state
        for number, state in enumerate(hidden_states or (), -1)
    }


def _image_pairs(
    model: VisionLanguageModel, reference: "PreTrainedModel", rows: int
) -> tuple[dict[str, _Pair], dict[str, _Pair]]:
    """What the first block reads for a random image, and the last block that it adds to."""
    count, inputs = model.image_format.sample(model)
    marks = [model.config.image_token_id] * count
    if model.token_types_name is not None:
        inputs[model.token_types_name] = np.ones((1, count), np.int64)
    expected = run_reference(reference, marks, **inputs).hidden_states
    checked = model.check_batch({"input_ids": [marks], **inputs})
    batch = jax.tree.map(lambda array: np.repeat(array, rows, axis=0), checked)
    actual = model(**batch, output_hidden_states=True).hidden_states
    assert actual is not None
    last = min(model.image_depth - 1, model.config.num_hidden_layers)
    later = {"image in the layers": _Pair(actual[last], expected[last])} if last else {}
    return {"image encoder": _Pair(actual[0], expected[0])}, later


def _check_layers(errors: Mapping[str, float], diverging: list[str], tolerance: float) -> Check:
    if diverging:
        return Check(False, f"{diverging[0]} is the first over {tolerance:g}")
    return Check(True, f"at most {max(errors.values()):.1e}, within {tolerance:g}")
