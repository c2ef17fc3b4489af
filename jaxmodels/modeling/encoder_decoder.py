"""The contract of an encoder-decoder (Vaswani et al., 2017).

An encoder reads a *source*, which is a text or a sound. A `Decoder` like any other then writes the
*target*, and sees the source through a `CrossAttention` in each block. So generation, caches and
the loss are those of a language model, with one step before them.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import TokenSlots
from jaxmodels.layers.context import Context, Source
from jaxmodels.layers.dropout import Key, named_key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import Sown, keep_sown, method_version, sown_in
from jaxmodels.layers.relative_bias import RelativeBias
from jaxmodels.layers.serialized.loss import IGNORED, serialized_cross_entropy
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.state.cache import Cache
from jaxmodels.modeling.base import Model, require_weights
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.checks import check_dropout_key, check_inputs
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.encoder import Wanted, positions_from_first_token
from jaxmodels.modeling.encoder_decoder_config import EncoderDecoderConfig
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, Labels, Task, Term, class_labels
from jaxmodels.sharding.parameters import Builder

E = TypeVar("E", bound=EncoderDecoderConfig)

_ONLY_THE_LAST = Wanted(hidden_states=False, attentions=False)


class SourceEncoder(nnx.Module):
    """An encoder-decoder's first half. A family's `__init__` sets these attributes.

    Attributes:
        layers: A `BlockList` of blocks that see both ways.
        norm: Optionally, applied to the last block's output.
        relative_bias: Optionally, added to every layer's scores.
    """

    layers: BlockStack
    norm: nnx.Module | None = None
    relative_bias: RelativeBias | None = None

    def __init__(self, make: Builder, config: Any) -> None:
        raise NotImplementedError

    def embed_sequence(self, source: jax.Array, positions: Int[Array, "#batch seq"]) -> Hidden:
        """The first block's input, from a text's embeddings or a sound's features."""
        raise NotImplementedError


class EncoderDecoder(Model[E]):
    """An encoder and a decoder, which share the decoder's embedding matrix.

    Attributes:
        encoder: An `encoder_class`.
        model: A `decoder_class`.
    """

    encoder_class: ClassVar[type[SourceEncoder]]
    decoder_class: ClassVar[type[Decoder]]
    input_names: ClassVar[tuple[str, ...]] = (
        "attention_mask",
        "decoder_input_ids",
        "decoder_attention_mask",
    )

    def declare(self, make: Builder) -> None:
        self.encoder = self.encoder_class(make, self.config)
        self.model = self.nested(self.decoder_class, make, self.config)

    def __call__(
        self,
        source: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        decoder_input_ids: ArrayLike | None = None,
        decoder_attention_mask: ArrayLike | None = None,
        *,
        cache: Cache | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        dropout_key: Key = None,
        **named_source: ArrayLike | None,
    ) -> Output:
        """Encode the source, run the decoder, and apply the model's head if it has one.

        Args:
            source: (batch, seq) of ids, or a speech model's features. It may be passed as
                `input_ids` or `input_features` instead. Leave it out once `cache` has seen it.
            attention_mask: (batch, seq) with 0 for the source's padding, on either side.
            decoder_input_ids: (batch, target_seq), from `config.decoder_start_token_id` on.
            decoder_attention_mask: As a `jm.Decoder`'s `attention_mask`.
            cache: From `new_cache` or an earlier output.
            output_hidden_states: Also return `encoder_hidden_states` and `decoder_hidden_states`.
            output_attentions: Also return `encoder_attentions`, `decoder_attentions` and
                `cross_attentions`. This rules the fused kernels out.
            dropout_key: A JAX random key turns dropout on, the same way on every mesh.
        """
        require_weights(self)
        check_dropout_key(dropout_key)
        source = _the_source(self, source, named_source)
        wanted = Wanted(output_hidden_states, output_attentions)
        inputs = encoded = seen = None
        if source is not None:
            inputs = self.check_source(source, attention_mask)
            encoded = run_encoder(self, inputs, dropout_key, wanted)
            seen = as_source(inputs, encoded)
        if decoder_input_ids is None:
            decoder_input_ids, decoder_attention_mask = self.default_target(inputs)
        output = self.model(
            decoder_input_ids,
            decoder_attention_mask,
            source=seen,
            cache=cache,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            dropout_key=dropout_key,
        )
        logits = self.logits(output.last_hidden_state, inputs, dropout_key)
        return _joined(encoded, output).replace(logits=logits)

    def encode(self, source: ArrayLike, attention_mask: ArrayLike | None = None) -> Hidden:
        """The encoder's output alone, as (batch, seq, hidden_size)."""
        require_weights(self)
        return run_encoder(self, self.check_source(source, attention_mask)).last_hidden_state

    def logits(self, hidden: Hidden, inputs: Inputs | None, key: Key) -> jax.Array | None:
        """What a head makes of the decoder's output. `inputs` are the encoder's."""
        return None

    def default_target(self, inputs: Inputs | None) -> tuple[jax.Array, jax.Array | None]:
        """The decoder's ids and mask, for a family in which a call may leave them out."""
        start = self.config.decoder_start_token_id
        raise JaxModelsError(
            f"A {type(self).__name__} needs decoder_input_ids. For the first token of an answer, "
            f"each row is [{start}]. jm.Generator writes whole answers."
        )

    def check_source(self, source: ArrayLike, attention_mask: ArrayLike | None) -> Inputs:
        """The encoder's arguments, as arrays."""
        if getattr(attention_mask, "ndim", None) == 4:
            raise JaxModelsError("An encoder-decoder's attention_mask has the shape (batch, seq).")
        inputs = check_inputs(self.config, source, attention_mask)
        seq, limit = inputs.tokens.shape[1], self.config.max_source_length
        if seq > limit:
            raise JaxModelsError(
                f"This model reads at most {limit} tokens, not {seq}. Cut the text."
            )
        return inputs

    def source_length(self, length: int) -> int:
        """How many tokens the encoder makes of an `abstract_source` of this `length`."""
        return length

    def abstract_source(self, rows: int, length: int) -> jax.ShapeDtypeStruct:
        """A batch of `length` tokens in each row, or for a speech model of whole windows."""
        return jax.ShapeDtypeStruct((rows, length), jnp.int32)

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        source = self.check_source(batch[self.main_input_name], batch.get("attention_mask"))
        arrays = {self.main_input_name: source.tokens}
        mask = source.attention_mask if self.main_input_name == "input_ids" else None
        ids, decoder_mask = batch.get("decoder_input_ids"), batch.get("decoder_attention_mask")
        if ids is not None:
            ids, decoder_mask, *_ = check_inputs(self.config, ids, decoder_mask)
        return arrays | {
            "attention_mask": mask,
            "decoder_input_ids": ids,
            "decoder_attention_mask": decoder_mask,
        }


class TargetTokens(Task["Seq2SeqLM"]):
    """Labels are the target's ids. By default, the decoder reads them shifted one place right."""

    head_name = "language head"
    peft_type = "SEQ_2_SEQ_LM"
    row_formats: ClassVar[tuple[str, ...]] = ("completion",)

    def check_labels(
        self, model: "Seq2SeqLM", name: str, labels: ArrayLike, rows: int, seq: int
    ) -> Labels:
        checked = class_labels(name, labels, [rows, "target_seq"], model.config.vocab_size)
        limit = model.config.max_sequence_length
        if checked.shape[1] > limit:
            raise JaxModelsError(
                f"This model writes at most {limit} tokens, and {name} has {checked.shape[1]}."
            )
        return checked

    def terms(self, model: "Seq2SeqLM", batch: Batch, key: Key) -> list[Term]:
        return [Term(target_losses(model, batch, key).sum())]


class Seq2SeqLM(EncoderDecoder[E], CausalLM[E]):  # type: ignore[misc]  # its call has a source
    """An encoder-decoder with a language head."""

    task: ClassVar[Task] = TargetTokens()

    def declare(self, make: Builder) -> None:
        CausalLM.declare(self, make)
        self.encoder = self.encoder_class(make, self.config)

    def logits(self, hidden: Hidden, inputs: Inputs | None, key: Key) -> jax.Array:
        return self._head_logits(hidden)


def target_losses(model: Seq2SeqLM, batch: Batch, key: Key = None) -> jax.Array:
    """The cross-entropy of each of a batch's `labels`, without holding all the logits."""
    config, labels = model.config, batch["labels"]
    if key is not None and (names := config.unsupported_in_training):
        raise JaxModelsError(
            f"The config sets {' and '.join(names)}, which training doesn't support. Remove that "
            "from config.json."
        )
    ids = batch.get("decoder_input_ids")
    if ids is None:
        given = jnp.where(labels == IGNORED, config.pad_token_id or 0, labels)
        ids = jnp.roll(given, 1, axis=1).at[:, 0].set(config.decoder_start_token_id)
    inputs = model.check_source(batch[model.main_input_name], batch.get("attention_mask"))
    source = as_source(inputs, run_encoder(model, inputs, key))
    output = model.model(ids, batch.get("decoder_attention_mask"), source=source, dropout_key=key)
    return serialized_cross_entropy(model.head, output.last_hidden_state, labels)


def call_on_ids(model: Model, ids: jax.Array) -> Output:
    """Any model's call, to be traced. Both halves of an encoder-decoder get these ids."""
    assert callable(model)
    if not isinstance(model, EncoderDecoder):
        return model(ids)
    source = ids if model.main_input_name == "input_ids" else blank_source(model, *ids.shape)
    return model(source, decoder_input_ids=ids)


def blank_source(model: Model, rows: int, length: int) -> jax.Array:
    """Zeros for a model's main input, with `length` tokens unless it always has a whole window."""
    if not isinstance(model, EncoderDecoder):
        return jnp.zeros((rows, length), jnp.int32)
    abstract = model.abstract_source(rows, length)
    return model.layout.constrain(jnp.zeros(abstract.shape, abstract.dtype), "batch")


def require_decoder_only(model: Model, job: str) -> None:
    if isinstance(model, EncoderDecoder):
        raise JaxModelsError(
            f"{job} isn't supported for a {type(model).__name__}, which is an encoder-decoder."
        )


def _the_source(
    model: EncoderDecoder, source: ArrayLike | None, named: dict[str, ArrayLike | None]
) -> ArrayLike | None:
    """A call's source, which it may have under the name that transformers gives it."""
    name = model.main_input_name
    if unknown := sorted(named.keys() - {name}):
        raise JaxModelsError(
            f"A {type(model).__name__} has no argument {' or '.join(unknown)}. It reads {name} "
            "and decoder_input_ids. For a loss, see jm.train_step or jm.evaluate."
        )
    if source is not None and named.get(name) is not None:
        raise JaxModelsError(f"This call has {name} twice, by position and by name.")
    return named.get(name) if source is None else source


def run_encoder(
    model: EncoderDecoder,
    inputs: Inputs,
    key: Key = None,
    wanted: Wanted = _ONLY_THE_LAST,
    adapter_ranks: Bool[Array, "batch 1 rank"] | None = None,
) -> Output:
    """For what `check_source` has returned."""
    forward = partial(_encode, wanted=wanted, version=method_version())
    output, sown = model.layout.run(forward, model, inputs, key, adapter_ranks)
    keep_sown(model.encoder, sown)
    return output


def as_source(inputs: Inputs, encoded: Output) -> Source:
    """What the decoder sees of the encoder's inputs and output."""
    hidden = encoded.last_hidden_state
    tokens = inputs._replace(tokens=hidden)
    return Source(hidden, TokenSlots(tokens.token_mask, tokens.slots))


@partial(jax.jit, static_argnames=("wanted", "version"))
def _encode(
    model: EncoderDecoder,
    inputs: Inputs,
    key: Key,
    adapter_ranks: jax.Array | None,
    *,
    wanted: Wanted,
    version: Hashable,
) -> tuple[Output, Sown]:
    encoder = with_dropout_key(model.encoder, None if key is None else named_key(key, "encoder"))
    padded = inputs.padded(model.layout)
    if padded.tokens.ndim == 2:
        positions = positions_from_first_token(padded.token_mask)
        x = encoder.embed_sequence(model.model.embed_ids(padded.tokens), positions)
    else:
        positions = jnp.arange(model.config.max_source_length)[None]
        x = encoder.embed_sequence(padded.tokens.astype(model.dtype), positions)

    tokens = padded._replace(tokens=x)
    context = Context(
        tokens=TokenSlots(tokens.token_mask, tokens.slots),
        bias=None if encoder.relative_bias is None else encoder.relative_bias.among(x.shape[1]),
        adapter_ranks=adapter_ranks,
        is_causal=False,
        padding_is_last=not padded.has_padding_mask,
        output_attentions=wanted.attentions,
    )
    stack = encoder.layers(x, context)
    *block_inputs, x = stack.hidden_states
    if encoder.norm is not None:
        x = encoder.norm(x)
    output = Output(
        x,
        hidden_states=(*block_inputs, x) if wanted.hidden_states else None,
        attentions=stack.attentions if wanted.attentions else None,
    )
    trim = partial(model.layout.trim, batch=len(inputs.tokens))
    return jax.tree.map(trim, output), sown_in(encoder)


def _joined(encoded: Output | None, decoded: Output) -> Output:
    """Both halves' outputs, under transformers' names."""
    output = decoded.replace(
        hidden_states=None,
        attentions=None,
        decoder_hidden_states=decoded.hidden_states,
        decoder_attentions=decoded.attentions,
    )
    if encoded is None:
        return output
    return output.replace(
        encoder_last_hidden_state=encoded.last_hidden_state,
        encoder_hidden_states=encoded.hidden_states,
        encoder_attentions=encoded.attentions,
    )
