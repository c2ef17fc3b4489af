"""What a model's head predicts: its labels and its loss, as in transformers.

A model class names its `task`. That is how training, inference and adapters learn what it can do,
without knowing its family. A family with a head of its own subclasses one of these.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.experts import load_balancing_loss
from jaxmodels.layers.head import Head
from jaxmodels.layers.serialized.loss import IGNORED, next_token_losses, serialized_cross_entropy
from jaxmodels.modeling.checks import Dim, as_array
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.outputs import Output

if TYPE_CHECKING:
    from jaxmodels.modeling.base import Model
    from jaxmodels.modeling.causal_lm import CausalLM

# Arrays by transformers' names. Until a batch has been checked, they may be lists.
Batch = Mapping[str, Any]
Labels = jax.Array | np.ndarray
ModelT = TypeVar("ModelT")
CausalLMT = TypeVar("CausalLMT", bound="CausalLM")
MaskedTokenModelT = TypeVar("MaskedTokenModelT", bound="MaskedTokenModel")


class CallableModel(Protocol):
    """A model whose call takes `input_ids`, its `input_names` and a `dropout_key`."""

    input_names: ClassVar[tuple[str, ...]]

    @property
    def config(self) -> Config: ...

    def __call__(self, *args: Any, **inputs: Any) -> Output: ...


class MaskedTokenModel(CallableModel, Protocol):
    """Its logits are `head(transform(base_model(...).last_hidden_state))`."""

    @property
    def base_model(self) -> CallableModel: ...

    @property
    def head(self) -> Head: ...

    def transform(self, x: jax.Array) -> jax.Array: ...


class Term(NamedTuple):
    """The loss for one kind of label, summed, so that a mean doesn't depend on how a batch is cut.

    Attributes:
        loss: The sum over the labels that are given.
        correct: How many of them were predicted, where that has a meaning.
    """

    loss: jax.Array
    correct: jax.Array | None = None


class Task(Generic[ModelT]):
    """A kind of head. A batch's loss is the sum of its `terms`, each divided by its count.

    Attributes:
        head_name: For messages.
        peft_type: PEFT's `task_type` for it.
        row_formats: The formats of rows that `jm.finetune` can teach it from.
        labels: The keys of its labels in a batch.
    """

    head_name: ClassVar[str]
    peft_type: ClassVar[str | None] = None
    row_formats: ClassVar[tuple[str, ...]] = ()
    labels: ClassVar[tuple[str, ...]] = ("labels",)

    def check_labels(
        self, model: ModelT, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        """The labels under `name` as an array, for a batch of that many rows and tokens."""
        raise NotImplementedError

    def terms(self, model: ModelT, batch: Batch, key: Key) -> list[Term]:
        """One for each of `labels`. `key` is for dropout, and None in evaluation."""
        raise NotImplementedError

    def counts(self, batch: Batch) -> jax.Array:
        """What each term is divided by: the number of its labels that aren't ignored."""
        return jnp.stack([_is_given(batch[name]).sum() for name in self.labels])


class NextToken(Task[CausalLMT]):
    """Labels line up with the ids, and each is predicted from the position before it."""

    head_name = "language head"
    peft_type = "CAUSAL_LM"
    row_formats: ClassVar[tuple[str, ...]] = ("text", "completion", "chat", "label", "tokenized")

    def check_labels(
        self, model: CausalLMT, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        return class_labels(name, labels, [rows, seq], model.config.vocab_size)

    def terms(self, model: CausalLMT, batch: Batch, key: Key) -> list[Term]:
        # As in transformers, but only in training, so that a perplexity stays one.
        balancing_weight = 0 if key is None else model.config.load_balancing_weight
        inputs: dict[str, Any] = {
            **self.tokens(model, batch, key),
            "attention_mask": batch.get("attention_mask"),
            "position_ids": batch.get("position_ids"),
        }
        if balancing_weight:
            inputs["output_router_logits"] = True
        output = with_dropout_key(model.model, key)(**inputs)

        loss = next_token_losses(model.head, output.last_hidden_state, batch["labels"]).sum()
        if balancing_weight:
            assert output.router_logits is not None
            top_k = model.config.num_experts_per_tok
            imbalance = load_balancing_loss(output.router_logits, top_k, token_mask_of(batch))
            loss += balancing_weight * imbalance * self.counts(batch)[0]
        return [Term(loss)]

    def tokens(self, model: CausalLMT, batch: Batch, key: Key) -> dict[str, Any]:
        """The decoder's input: `input_ids`, and for a model that takes them, `images`."""
        return {"input_ids": batch["input_ids"]}

    def counts(self, batch: Batch) -> jax.Array:
        return super().counts({"labels": batch["labels"][:, 1:]})


class MaskedToken(Task[MaskedTokenModelT]):
    """The loss applies the model's `head` itself, so that the logits are never all in memory."""

    head_name = "masked-token head"
    row_formats: ClassVar[tuple[str, ...]] = ("text",)

    def check_labels(
        self, model: MaskedTokenModelT, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        return class_labels(name, labels, [rows, seq], model.config.vocab_size)

    def terms(self, model: MaskedTokenModelT, batch: Batch, key: Key) -> list[Term]:
        model = with_dropout_key(model, key)  # all of it, since `transform` may have dropout too
        return self.terms_from(model, _call(model.base_model, batch, key=None), batch)

    def terms_from(self, model: MaskedTokenModelT, output: Output, batch: Batch) -> list[Term]:
        """The terms, given the output of the model without its head."""
        hidden = model.transform(output.last_hidden_state)
        return [Term(serialized_cross_entropy(model.head, hidden, batch["labels"]).sum())]


class SequenceClassification(Task[CallableModel]):
    """The labels' dtype and shape select the loss, since one batch's values can't tell.

    - A class index for each row: cross-entropy.
    - For one output, the integers 0 and 1: binary cross-entropy, as for a reranker.
    - Floats: the config's `problem_type`. Without one, squared error for one output, and binary
      cross-entropy for several.
    """

    head_name = "sequence classifier"
    peft_type = "SEQ_CLS"
    row_formats = ("label",)

    def check_labels(
        self, model: CallableModel, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        outputs = len(model.config.labels)
        if outputs > 1 and np.ndim(labels) != 2:
            return class_labels(name, labels, [rows], outputs)

        shape = [rows] if np.ndim(labels) == 1 else [rows, outputs]
        array = as_array(name, labels, *shape)
        if _are_floats(array) or not _leaves_loss_open(model.config):
            return array.astype(np.float32)
        if isinstance(array, np.ndarray) and not np.isin(array, (0, 1, IGNORED)).all():
            raise JaxModelsError(
                f"For one output, whole-number {name} must be 0 or 1, and train by binary "
                "cross-entropy. For a regression, pass them as floats."
            )
        return array.astype(np.int32)

    def terms(self, model: CallableModel, batch: Batch, key: Key) -> list[Term]:
        logits = _required(_call(model, batch, key).logits)
        labels = batch["labels"]
        has_one_output = logits.shape[-1] == 1
        if not _are_floats(labels) and not has_one_output:
            return [cross_entropy_term(logits, labels)]

        is_given = _is_given(labels).reshape(logits.shape)
        targets = jnp.nan_to_num(labels.astype(jnp.float32)).reshape(logits.shape)
        if not _are_floats(labels):
            # Nothing can be raised under jit, so any label but 0 and 1 makes the loss NaN.
            targets = jnp.where(is_given & (targets != 0) & (targets != 1), jnp.nan, targets)
        elif model.config.problem_type == "regression" or _leaves_loss_open(model.config):
            return [Term(jnp.square(logits - targets).sum(where=is_given))]
        losses = optax.sigmoid_binary_cross_entropy(logits, targets)
        is_correct = (logits > 0) == (targets > 0.5)
        return [Term(losses.sum(where=is_given), is_correct.sum(where=is_given))]


class TokenClassification(Task[CallableModel]):
    head_name = "token classifier"
    peft_type = "TOKEN_CLS"
    row_formats = ("tags",)

    def check_labels(
        self, model: CallableModel, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        return class_labels(name, labels, [rows, seq], len(model.config.labels))

    def terms(self, model: CallableModel, batch: Batch, key: Key) -> list[Term]:
        logits = _required(_call(model, batch, key).logits)
        return [cross_entropy_term(logits, batch["labels"])]


class QuestionAnswering(Task[CallableModel]):
    """The loss is the mean of those for the answer's first token and for its last."""

    head_name = "question-answering head"
    peft_type = "QUESTION_ANS"
    row_formats = ("answer", "squad")
    labels = ("start_positions", "end_positions")

    def check_labels(
        self, model: CallableModel, name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        return class_labels(name, labels, [rows], seq)

    def terms(self, model: CallableModel, batch: Batch, key: Key) -> list[Term]:
        output = _call(model, batch, key)
        start = cross_entropy_term(_required(output.start_logits), batch["start_positions"])
        end = cross_entropy_term(_required(output.end_logits), batch["end_positions"])
        return [Term(start.loss / 2, start.correct), Term(end.loss / 2, end.correct)]


# Asking what a model can do. A task is read from the class, since a user's model may have an
# attribute of that name.


def task_of(model: "Model") -> Task:
    task = type(model).task
    if task is None:
        raise JaxModelsError(
            f"A {type(model).__name__} has no head to train. "
            'Load it with one, as in jm.load(..., architecture="ForMaskedLM", fresh="head").'
        )
    return task


def require_task(model: object, job: str, *tasks: type[Task]) -> None:
    if not isinstance(getattr(type(model), "task", None), tasks):
        wanted = " or a ".join(task.head_name for task in tasks)
        raise JaxModelsError(
            f"{job} needs a model with a {wanted}, and this is a {type(model).__name__}. "
            "Use a checkpoint that was trained for the task."
        )


def predicts_next_token(model: "Model") -> bool:
    return isinstance(type(model).task, NextToken)


def may_be_binary(model: "Model") -> bool:
    """Whether it classifies with one output, and leaves it to the labels to say what that means."""
    return isinstance(type(model).task, SequenceClassification) and _leaves_loss_open(model.config)


# What the tasks are made of.


def class_labels(name: str, labels: ArrayLike, shape: list[Dim], classes: int) -> Labels:
    """Indices of classes, as an array of this shape. Values are checked if they are on the host."""
    array = as_array(name, labels, *shape, whole=True)
    if isinstance(array, np.ndarray):
        is_valid = ((array >= 0) & (array < classes)) | (array == IGNORED)
        if not is_valid.all():
            raise JaxModelsError(
                f"{name} must be from 0 to {classes - 1}, or {IGNORED} to be ignored."
            )
    return array


def cross_entropy_term(logits: jax.Array, labels: jax.Array) -> Term:
    """A label that is neither a class nor ignored gives NaN, since jit can raise nothing."""
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(is_class, labels, 0))
    losses = jnp.where(is_class, losses, jnp.nan)
    return Term(losses.sum(where=labels != IGNORED), (logits.argmax(axis=-1) == labels).sum())


def _call(model: CallableModel, batch: Batch, key: Key) -> Output:
    inputs = {name: batch.get(name) for name in ("input_ids", *model.input_names)}
    return model(**inputs, dropout_key=key)


def _required(logits: jax.Array | None) -> jax.Array:
    if logits is None:
        raise JaxModelsError("This model's call doesn't return the logits that its task needs.")
    return logits


def _leaves_loss_open(config: Config) -> bool:
    return len(config.labels) == 1 and config.problem_type is None


def token_mask_of(batch: Batch) -> jax.Array:
    """Which positions hold a real token, and so count in the experts' load."""
    mask = batch.get("attention_mask")
    positions = batch.get("position_ids")
    shape = batch["labels"].shape
    if mask is not None and mask.ndim == 2:
        return mask
    if mask is None and positions is not None:
        # A packed row is filled up with documents of one token, so those don't count.
        continues_document = jnp.broadcast_to(positions != 0, shape)
        starts_longer_document = jnp.pad(continues_document[:, 1:], [(0, 0), (0, 1)])
        return continues_document | starts_longer_document
    # A 4-D mask doesn't say, so only rows without any label are left out.
    return jnp.broadcast_to(_is_given(batch["labels"]).any(axis=1, keepdims=True), shape)


def _are_floats(labels: Labels) -> bool:
    return jnp.issubdtype(labels.dtype, jnp.floating)


def _is_given(labels: jax.Array) -> jax.Array:
    return ~jnp.isnan(labels) if _are_floats(labels) else labels != IGNORED
