"""`jm.serialized_cross_entropy`: the language-model loss, without ever holding all the logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.attention import MASKED
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Matrix, Rows
from jaxmodels.kernels.matmul import fastest_product
from jaxmodels.kernels.quantized import rounded_inputs
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.head import Head, finish_logits
from jaxmodels.layers.serialized.chunking import Chunking, Step
from jaxmodels.layers.serialized.split import SerializedEmbedding
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.fsdp import Shards
from jaxmodels.sharding.layout import Layout, Name, pad_to
from jaxmodels.sharding.tokens import from_rows, to_rows

IGNORED = -100
_ROWS = ("batch", "sequence", "stage")  # every stage of a pipeline has the head, and takes some
_LOGITS_AT_ONCE = 2**23  # on each device
_FEWEST_COLUMNS = 256  # a narrower matmul runs well below a device's speed
_FEWEST_ROWS = 64  # that are worth a branch to skip
_MOST_SORTED = 2**20  # values of hidden states. Copies of more would undo what the steps save

Labels = jax.Array | np.ndarray


def serialized_cross_entropy(
    head: Head, hidden_states: ArrayLike, labels: ArrayLike, *, factor: int | None = None
) -> Float[Array, "..."]:
    """Minus the log-probability of each label, in float32. It is 0 where the label is -100.

    Each device works through its shard of the vocabulary in steps, and keeps two numbers for each
    token. The backward pass computes each step's logits again.

    Args:
        head: A language model's `head`.
        hidden_states: (..., hidden_size), from its bare `model`.
        labels: (...): the token that each state should predict. Nothing is shifted for you.
            Under jit, one that is outside the vocabulary gives NaN.
        factor: The number of steps. By default, 16 or as many as keep each one's logits to 32
            MiB, but none narrower than 256 ids.
    """
    _require_plain_head(head)
    if factor is not None:
        require_int("factor", factor, 1)
    hidden = jnp.asarray(hidden_states)
    labels = labels if isinstance(labels, jax.Array) else np.asarray(labels)
    _require_a_label_for_each(head, hidden, labels)
    (losses,) = head.table.layout.run(partial(_losses, factor=factor), head, hidden, labels)
    return losses


def losses_and_entropies(head: Head, hidden: jax.Array, labels: jax.Array) -> list[jax.Array]:
    """`serialized_cross_entropy`, and each labelled position's entropy, which has no gradient."""
    _require_plain_head(head)
    return head.table.layout.run(partial(_losses, with_entropy=True), head, hidden, labels)


def _require_plain_head(head: Head) -> None:
    if not isinstance(head, Head):
        raise JaxModelsError(f"Pass a language model's .head, not a {type(head).__name__}.")
    if type(head.table).attend not in (Embedding.attend, SerializedEmbedding.attend):
        raise JaxModelsError(
            f"{type(head.table).__name__} overrides attend, which the loss can't follow in steps. "
            "Make the head a plain jm.Embedding."
        )


def _require_a_label_for_each(head: Head, hidden: jax.Array, labels: Labels) -> None:
    table = head.table.pieces[0] if isinstance(head.table, SerializedEmbedding) else head.table
    width = table.weight.declaration.axes[1].size
    if hidden.shape != (*labels.shape, width) or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise JaxModelsError(
            f"hidden_states must be (..., {width}), with an integer label for each, "
            f"not {hidden.shape} with {labels.dtype} labels of {labels.shape}."
        )
    if not isinstance(labels, jax.core.Tracer) and not _is_valid(head, np.asarray(labels)).all():
        raise JaxModelsError(f"Labels must be from 0 to {head.vocab_size - 1}, or {IGNORED}.")


def next_token_losses(head: Head, hidden: jax.Array, labels: jax.Array) -> jax.Array:
    """For `labels` that line up with the inputs. Each position has the loss of the next one's."""
    if head.table.layout.shards("residual") == 1:
        return serialized_cross_entropy(head, hidden[:, :-1], labels[:, 1:])
    # Cutting a split sequence would make it uneven.
    shifted = jnp.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED)
    return serialized_cross_entropy(head, hidden, shifted)[:, :-1]


def usual_factor(tokens: int, vocab: int) -> int:
    """The default number of steps, for this many tokens and ids on one device."""
    wanted = max(16, math.ceil(tokens * vocab / _LOGITS_AT_ONCE))
    return max(1, min(wanted, vocab // _FEWEST_COLUMNS))


def _is_valid(head: Head, labels: Labels) -> Labels:
    return (labels == IGNORED) | ((labels >= 0) & (labels < head.vocab_size))


class _Piece(NamedTuple):
    """A piece of the head's table. An ordinary embedding is a single one."""

    weight: nnx.Param
    bias: jax.Array
    ids: jax.Array  # of its rows


class _StoredWeights(NamedTuple):
    """The pieces' weights as the devices hold them: perhaps quantized, or sharded by FSDP."""

    arrays: list[list[jax.Array]]  # for each piece
    names: tuple[Name, ...]  # of the axes of each array
    to_matrix: Callable[..., Matrix]  # from the same ids' slice of each of a piece's arrays


@partial(jax.jit, static_argnames=["factor", "with_entropy"])
@jax.named_scope("loss")
def _losses(
    head: Head,
    hidden: jax.Array,
    labels: jax.Array,
    factor: int | None = None,
    with_entropy: bool = False,
) -> list[jax.Array]:
    layout = head.table.layout
    num_rows = labels.size + -labels.size % layout.shards(_ROWS)
    rows = pad_to(to_rows(layout, hidden, labels.shape), [num_rows])
    row_labels = pad_to(to_rows(layout, labels, labels.shape), [num_rows])
    if layout.shards("stage") > 1:  # so that the gradient is gathered over the stages alone
        rows = layout.constrain(rows, _ROWS[:2])
    pieces = _pieces(head)
    if not isinstance(head.table, SerializedEmbedding):
        rows = rounded_inputs(rows, head.table.weight)

    weights = _stored([piece.weight for piece in pieces], layout, rows.dtype)
    finish = partial(finish_logits, scale=head.scale, softcap=head.softcap)
    vocab_axis = weights.names.index("vocab")
    summarizer = _Summarizer(
        layout, vocab_axis, weights.to_matrix, finish, head.vocab_size, factor, with_entropy
    )
    summarize = layout.on_each_device(
        summarizer.summarize, [[_ROWS], [_ROWS], weights.names, ["vocab"]], ["vocab", None, _ROWS]
    )
    biases_and_ids = [(piece.bias, piece.ids) for piece in pieces]
    summaries = summarize(rows, row_labels, weights.arrays, biases_and_ids)

    # Over the steps of all devices. Only one of them has a token's label, and the rest give 0.
    log_sums, label_logits, *mean_logits = jnp.unstack(summaries, axis=1)
    log_sum = jax.nn.logsumexp(log_sums, axis=0)
    results = [log_sum - label_logits.sum(axis=0)]
    if with_entropy:
        mean_logit = (jnp.exp(log_sums - log_sum) * mean_logits[0]).sum(axis=0)
        results.append(jax.lax.stop_gradient(log_sum - mean_logit))

    def like_labels(values: jax.Array) -> jax.Array:
        values = from_rows(layout, layout.constrain(values, _ROWS)[: labels.size], labels.shape)
        return jnp.where(_is_valid(head, labels), jnp.where(labels == IGNORED, 0, values), jnp.nan)

    return [like_labels(values) for values in results]


def _pieces(head: Head) -> list[_Piece]:
    table = head.table
    ids = jnp.arange(table.layout.padded(table.rows))
    bias = jnp.zeros(ids.shape) if head.bias is None else head.bias[...].astype(jnp.float32)
    if not isinstance(table, SerializedEmbedding):
        return [_Piece(table.weight, bias, ids)]
    return [
        _Piece(piece.weight, table.cut.take(bias, 0, *span), table.cut.take(ids, 0, *span))
        for piece, span in zip(table.pieces, table.cut.spans, strict=True)
    ]


def _stored(weights: list[nnx.Param], layout: Layout, dtype: DTypeLike) -> _StoredWeights:
    value = weights[0].get_value()
    if isinstance(value, Quantized):  # and so in one piece

        def decode(*arrays: jax.Array) -> Matrix:
            columns = value.replace(by_output=dict(zip(value.by_output, arrays, strict=True)))
            return columns.gathered().decode(dtype).T

        names = (value.matrix_axes[0], "vocab")
        return _StoredWeights([list(value.by_output.values())], names, decode)

    shards = [Shards.of(weight, layout) for weight in weights]

    def gather(array: jax.Array) -> Matrix:
        return shards[0].gather(array.astype(dtype))

    return _StoredWeights([[shard.array] for shard in shards], shards[0].names, gather)


@dataclass(frozen=True)
class _Summarizer:
    """The work of one device, on its rows and its shard of the vocabulary."""

    layout: Layout
    vocab_axis: int  # of the stored arrays
    to_matrix: Callable[..., Matrix]
    finish: Callable[[jax.Array, jax.Array], jax.Array]  # from products and a bias to logits
    vocab_size: int
    factor: int | None
    with_entropy: bool

    def summarize(
        self,
        rows: Rows,
        labels: Int[Array, " rows"],
        weights: list[list[jax.Array]],
        biases_and_ids: list[tuple[jax.Array, jax.Array]],
    ) -> Float[Array, "steps numbers rows"]:
        """For each step, its logits' logsumexp, and the label's logit if it has that.

        For the entropy, a third number is the mean of its logits under their softmax.
        """
        row_counts = self._row_counts(rows)
        if len(row_counts) == 1:
            summary = partial(self._summary, len(rows), rows, labels)
            return self._in_steps(summary, rows, weights, biases_and_ids)

        # Put labelled tokens first, and take the branch with the fewest rows that holds them all.
        order = jnp.argsort(labels == IGNORED)
        rows, labels = rows[order], labels[order]
        branch = (np.array(row_counts) < (labels != IGNORED).sum()).sum()
        # Checkpointed, or each branch would make room for what all the others save.
        branches = [
            jax.checkpoint(partial(self._summary, count, rows, labels), prevent_cse=False)
            for count in row_counts
        ]
        summary = partial(jax.lax.switch, branch, branches)
        return self._in_steps(summary, rows, weights, biases_and_ids)[..., jnp.argsort(order)]

    def _row_counts(self, rows: Rows) -> list[int]:
        """How many rows each branch computes. With several, unlabelled tokens can be skipped."""
        branches = min(platform_of(self.layout).loss_branches, len(rows) // _FEWEST_ROWS)
        if branches <= 1 or rows.size > _MOST_SORTED:
            return [len(rows)]
        return [math.ceil(len(rows) * number / branches) for number in range(1, branches + 1)]

    def _in_steps(
        self,
        summary: Callable[..., jax.Array],
        rows: Rows,
        weights: list[list[jax.Array]],
        biases_and_ids: list[tuple[jax.Array, jax.Array]],
    ) -> Float[Array, "steps numbers rows"]:
        wide_rows = rows.astype(jnp.float32)  # so that the steps' gradients add up in float32

        def scan_piece(arrays: list[jax.Array], bias: jax.Array, ids: jax.Array) -> jax.Array:
            factor = self.factor or usual_factor(len(rows), len(weights) * len(ids))
            steps = math.ceil(factor / len(weights))
            cut = Chunking(len(ids), 1, min(steps, len(ids)))

            def summarize_step(_: None, step: Step) -> tuple[None, jax.Array]:
                step_bias, *step_arrays = step.pieces
                step_ids = cut.take(ids, 0, step.start, cut.longest)
                step_ids = jnp.where(step.in_piece, step_ids, self.vocab_size)  # as for padding
                return None, summary(wide_rows, self.to_matrix(*step_arrays), step_bias, step_ids)

            axes = [0] + [self.vocab_axis] * len(arrays)
            _, summaries = cut.scan(summarize_step, None, [bias, *arrays], axes)
            return summaries

        pieces = zip(weights, biases_and_ids, strict=True)
        return jnp.concatenate([scan_piece(arrays, bias, ids) for arrays, (bias, ids) in pieces])

    def _summary(
        self,
        count: int,
        rows: Rows,
        labels: Int[Array, " rows"],
        wide_rows: Rows,
        matrix: Matrix,
        bias: jax.Array,
        ids: jax.Array,
    ) -> Float[Array, "numbers rows"]:
        """One step, for the first `count` rows. `rows` gives only the shape and the dtype."""
        product = fastest_product(rows, self.layout, jnp.float32)
        logits = self.finish(product(wide_rows[:count].astype(rows.dtype), matrix), bias)
        logits += jnp.where(ids < self.vocab_size, 0, MASKED)
        label_logits = jnp.where(ids == labels[:count, None], logits, 0).sum(axis=1)
        summary = [jax.nn.logsumexp(logits, axis=1), label_logits]
        if self.with_entropy:
            probabilities = jnp.exp(logits - summary[0][:, None])
            real_logits = jnp.where(ids < self.vocab_size, logits, 0)
            summary.append(jax.lax.stop_gradient((probabilities * real_logits).sum(axis=1)))
        return pad_to(jnp.stack(summary), [len(summary), len(rows)])
