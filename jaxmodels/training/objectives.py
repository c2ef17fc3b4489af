"""What each kind of model is trained to do. Losses and the keys of a batch are transformers'."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.serialized.loss import IGNORED, serialized_cross_entropy
from jaxmodels.models.bert import heads
from jaxmodels.models.decoder import CausalLM
from jaxmodels.models.magma.model import Magma

Batch = Mapping[str, Any]


class Term(NamedTuple):
    """Sums, so that a mean over all the labels of a batch doesn't depend on how it is cut up."""

    loss: jax.Array
    correct: jax.Array | None = None


class Objective(NamedTuple):
    inputs: tuple[str, ...]  # beside input_ids, all optional
    labels: tuple[str, ...]
    terms: Callable[[Any, Batch, Key], list[Term]]  # one for each of `labels`


def objective_of(model: Any) -> Objective:
    for cls, objective in _OBJECTIVES.items():
        if isinstance(model, cls):
            return objective
    raise JaxModelsError(
        f"A {type(model).__name__} has no head to train. "
        'Load it with one, as in jm.load(..., architecture="BertForMaskedLM", fresh="head").'
    )


def label_counts(model: Any, batch: Batch) -> jax.Array:
    """What each term is divided by."""
    shift = (slice(None), slice(1, None)) if isinstance(model, CausalLM) else ...
    return jnp.stack([_is_given(batch[name][shift]).sum() for name in objective_of(model).labels])


def _is_given(labels: jax.Array) -> jax.Array:
    return ~jnp.isnan(labels) if jnp.issubdtype(labels.dtype, jnp.floating) else labels != IGNORED


def _next_token(model: CausalLM, batch: Batch, key: Key) -> list[Term]:
    tokens = {"input_ids": batch["input_ids"]}
    if isinstance(model, Magma) and "pixel_values" in batch:
        embeds = model.embed_inputs(batch["input_ids"], batch["pixel_values"], dropout_key=key)
        tokens = {"inputs_embeds": embeds}
    output = model.model(**tokens, **{name: batch[name] for name in _DECODER if name in batch})
    hidden, labels = output.last_hidden_state[:, :-1], batch["labels"][:, 1:]
    return [Term(serialized_cross_entropy(model.head, hidden, labels).sum())]


def _encode(model: Any, batch: Batch, key: Key) -> Any:
    return model(**{name: batch.get(name) for name in ("input_ids", *_ENCODER)}, dropout_key=key)


def _masked_tokens(model: Any, batch: Batch, key: Key) -> list[Term]:
    output, predictions = _encode(model.bert, batch, key), model.predictions
    head = predictions.head(model.bert.embeddings.word_embeddings)
    hidden = predictions.transform(output.last_hidden_state)
    terms = [Term(serialized_cross_entropy(head, hidden, batch["labels"]).sum())]
    if isinstance(model, heads.BertForPreTraining):
        logits = model.seq_relationship(output.pooler_output[:, None], jnp.float32)[:, 0]
        terms.append(_choice(logits, batch["next_sentence_label"]))
    return terms


def _classes(model: Any, batch: Batch, key: Key) -> list[Term]:
    logits, labels = _encode(model, batch, key).logits, batch["labels"]
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        return [_choice(logits, labels)]
    given, labels = (f(labels).reshape(logits.shape) for f in (_is_given, jnp.nan_to_num))
    kind = model.config.problem_type
    if kind == "regression" or (kind is None and logits.shape[-1] == 1):
        return [Term(jnp.square(logits - labels).sum(where=given))]
    losses = optax.sigmoid_binary_cross_entropy(logits, labels)
    return [Term(losses.sum(where=given), ((logits > 0) == (labels > 0.5)).sum(where=given))]


def _span(model: Any, batch: Batch, key: Key) -> list[Term]:
    output = _encode(model, batch, key)
    ends = [(output.start_logits, "start_positions"), (output.end_logits, "end_positions")]
    terms = [_choice(logits, batch[name]) for logits, name in ends]
    return [Term(term.loss / 2, term.correct) for term in terms]


def _choice(logits: jax.Array, labels: jax.Array) -> Term:
    given, known = labels != IGNORED, (labels >= 0) & (labels < logits.shape[-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(known, labels, 0))
    losses = jnp.where(known, losses, jnp.nan)
    return Term(losses.sum(where=given), (logits.argmax(axis=-1) == labels).sum())


_DECODER = ("attention_mask", "position_ids")
_ENCODER = (*_DECODER, "token_type_ids")
_OBJECTIVES = {
    Magma: Objective((*_DECODER, "pixel_values"), ("labels",), _next_token),
    CausalLM: Objective(_DECODER, ("labels",), _next_token),
    heads.BertForMaskedLM: Objective(_ENCODER, ("labels",), _masked_tokens),
    heads.BertForPreTraining: Objective(
        _ENCODER, ("labels", "next_sentence_label"), _masked_tokens
    ),
    heads.BertForSequenceClassification: Objective(_ENCODER, ("labels",), _classes),
    heads.BertForTokenClassification: Objective(_ENCODER, ("labels",), _classes),
    heads.BertForQuestionAnswering: Objective(
        _ENCODER, ("start_positions", "end_positions"), _span
    ),
}
