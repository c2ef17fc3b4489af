"""What a model's head predicts: its labels and its loss, as in transformers.

A model's `task` is how training, inference and adapters learn what it can do.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.experts import load_balancing_loss
from jaxmodels.layers.serialized.loss import IGNORED, next_token_losses, serialized_cross_entropy
from jaxmodels.modeling.checks import as_array

Batch = Mapping[str, Any]


class Term(NamedTuple):
    """Sums, so that a mean over all the labels of a batch doesn't depend on how it is cut up."""

    loss: jax.Array
    correct: jax.Array | None = None


class Task:
    head_name: ClassVar[str]  # for messages
    peft_type: ClassVar[str | None] = None
    row_forms: ClassVar[tuple[str, ...]] = ()  # that `jm.finetune` can train it on
    labels: ClassVar[tuple[str, ...]] = ("labels",)  # their keys in a batch

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        """One of `labels` as an array, for a batch of that many rows and tokens."""
        raise NotImplementedError

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        """The loss for each of `labels`."""
        raise NotImplementedError

    def counts(self, batch: Batch) -> jax.Array:
        """What each term is divided by."""
        return jnp.stack([_is_given(batch[name]).sum() for name in self.labels])


class NextToken(Task):
    head_name = "language head"
    peft_type = "CAUSAL_LM"
    row_forms: ClassVar[tuple[str, ...]] = (
        "text",
        "completion",
        "chat",
        "label",
        "tokenized",
        "preference",
    )

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        return class_labels(name, labels, [rows, seq], model.config.vocab_size)

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        given = {name: batch.get(name) for name in ("attention_mask", "position_ids")}
        decoder = with_dropout_key(model.model, key)
        # As in transformers, but only in training, so that a perplexity stays one.
        balancing = 0 if key is None else model.config.load_balancing_weight
        given |= {"output_router_logits": True} if balancing else {}
        output = decoder(**self.tokens(model, batch, key), **given)
        loss = next_token_losses(model.head, output.last_hidden_state, batch["labels"]).sum()
        if balancing:
            top_k = model.config.num_experts_per_tok
            imbalance = load_balancing_loss(output.router_logits, top_k, _token_mask(batch))
            loss += balancing * imbalance * self.counts(batch)[0]
        return [Term(loss)]

    def tokens(self, model: Any, batch: Batch, key: Key) -> dict[str, jax.Array]:
        return {"input_ids": batch["input_ids"]}

    def counts(self, batch: Batch) -> jax.Array:
        return super().counts({"labels": batch["labels"][:, 1:]})


class MaskedToken(Task):
    """The model has a `head`, and a method `transform` that prepares hidden states for it."""

    head_name = "masked-token head"
    row_forms: ClassVar[tuple[str, ...]] = ("text",)

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        return class_labels(name, labels, [rows, seq], model.config.vocab_size)

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        return self.terms_from(model, _encode(model.base_model, batch, key), batch)

    def terms_from(self, model: Any, output: Any, batch: Batch) -> list[Term]:
        hidden = model.transform(output.last_hidden_state)
        return [Term(serialized_cross_entropy(model.head, hidden, batch["labels"]).sum())]


class SequenceClassification(Task):
    head_name = "sequence classifier"
    peft_type = "SEQ_CLS"
    row_forms = ("label",)

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        classes = len(model.config.labels)
        if classes > 1 and np.ndim(labels) != 2:
            return class_labels(name, labels, [rows], classes)
        labels = as_array(name, labels, *([rows] if np.ndim(labels) == 1 else [rows, classes]))
        if not may_be_binary(model) or jnp.issubdtype(labels.dtype, jnp.floating):
            return labels.astype(np.float32)  # regression, or several labels for each row
        # By the dtype, since the values of one batch can't tell ratings from verdicts.
        if isinstance(labels, np.ndarray) and not np.isin(labels, (0, 1, IGNORED)).all():
            raise JaxModelsError(
                f"For one output, whole-number {name} must be 0 or 1, and train by binary "
                "cross-entropy. For a regression, pass them as floats."
            )
        return labels.astype(np.int32)

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        logits, labels = _encode(model, batch, key).logits, batch["labels"]
        are_floats, has_one_output = (
            jnp.issubdtype(labels.dtype, jnp.floating),
            logits.shape[-1] == 1,
        )
        if not (are_floats or has_one_output):
            return [cross_entropy_term(logits, labels)]
        given = _is_given(labels).reshape(logits.shape)
        labels = jnp.nan_to_num(labels.astype(jnp.float32)).reshape(logits.shape)
        if not are_floats:  # a reranker's 0 and 1, as sentence-transformers trains on them
            labels = jnp.where(given & (labels != 0) & (labels != 1), jnp.nan, labels)
        kind = model.config.problem_type
        if are_floats and (kind == "regression" or (kind is None and has_one_output)):
            return [Term(jnp.square(logits - labels).sum(where=given))]
        losses = optax.sigmoid_binary_cross_entropy(logits, labels)
        return [Term(losses.sum(where=given), ((logits > 0) == (labels > 0.5)).sum(where=given))]


class TokenClassification(Task):
    head_name = "token classifier"
    peft_type = "TOKEN_CLS"
    row_forms = ("tags",)

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        return class_labels(name, labels, [rows, seq], len(model.config.labels))

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        return [cross_entropy_term(_encode(model, batch, key).logits, batch["labels"])]


class QuestionAnswering(Task):
    head_name = "question-answering head"
    peft_type = "QUESTION_ANS"
    row_forms = ("answer", "squad")
    labels = ("start_positions", "end_positions")

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        return class_labels(name, labels, [rows], seq)

    def terms(self, model: Any, batch: Batch, key: Key) -> list[Term]:
        output = _encode(model, batch, key)
        ends = zip((output.start_logits, output.end_logits), self.labels, strict=True)
        terms = [cross_entropy_term(logits, batch[name]) for logits, name in ends]
        return [Term(term.loss / 2, term.correct) for term in terms]


def may_be_binary(model: Any) -> bool:
    """Whether it classifies with one output, and leaves it to the labels to say what that means."""
    if not isinstance(type(model).task, SequenceClassification):
        return False
    return len(model.config.labels) == 1 and model.config.problem_type is None


def task_of(model: Any) -> Task:
    if (task := type(model).task) is None:
        raise JaxModelsError(
            f"A {type(model).__name__} has no head to train. "
            'Load it with one, as in jm.load(..., architecture="ForMaskedLM", fresh="head").'
        )
    return task


def predicts_next_token(model: Any) -> bool:
    return isinstance(type(model).task, NextToken)


def require_task(model: Any, job: str, *tasks: type[Task]) -> None:
    if not isinstance(getattr(type(model), "task", None), tasks):
        wanted = " or a ".join(task.head_name for task in tasks)
        raise JaxModelsError(
            f"{job} needs a model with a {wanted}, and this is a {type(model).__name__}. "
            "Use a checkpoint that was trained for the task."
        )


def class_labels(name: str, labels: Any, shape: list[int], classes: int) -> Any:
    labels = as_array(name, labels, *shape, whole=True)
    if (
        isinstance(labels, np.ndarray)
        and ((labels >= classes) | (labels < 0) & (labels != IGNORED)).any()
    ):
        raise JaxModelsError(f"{name} must be from 0 to {classes - 1}, or {IGNORED} to be ignored.")
    return labels


def cross_entropy_term(logits: jax.Array, labels: jax.Array) -> Term:
    given, known = labels != IGNORED, (labels >= 0) & (labels < logits.shape[-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(known, labels, 0))
    losses = jnp.where(known, losses, jnp.nan)
    return Term(losses.sum(where=given), (logits.argmax(axis=-1) == labels).sum())


def _encode(model: Any, batch: Batch, key: Key) -> Any:
    inputs = {name: batch.get(name) for name in ("input_ids", *model.input_names)}
    return model(**inputs, dropout_key=key)


def _token_mask(batch: Batch) -> jax.Array | None:
    """A packed row is filled up with documents of one token. With a 4-D mask, labels must tell."""
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if mask is not None and mask.ndim == 2:
        return mask
    if mask is None and positions is not None:
        is_inside = jnp.broadcast_to(positions != 0, batch["labels"].shape)
        return is_inside | jnp.pad(is_inside[:, 1:], [(0, 0), (0, 1)])
    has_labels = _is_given(batch["labels"]).any(axis=1, keepdims=True)
    return jnp.broadcast_to(has_labels, batch["labels"].shape)


def _is_given(labels: jax.Array) -> jax.Array:
    return ~jnp.isnan(labels) if jnp.issubdtype(labels.dtype, jnp.floating) else labels != IGNORED
