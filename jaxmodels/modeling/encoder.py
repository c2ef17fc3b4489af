"""The contract of an encoder: embed, run blocks that see both ways, and normalize.

A family subclasses `Encoder`, declares its modules, and overrides the parts in which it differs.
The heads in `encoder_heads.py`, the losses and the tasks all reach those parts through its call.
"""

from collections.abc import Hashable
from functools import partial
from typing import ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import TokenSlots
from jaxmodels.layers.context import Context, ScoreBias
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import Sown, keep_sown, method_version, sown_in
from jaxmodels.layers.rotary import Rotary, as_rotaries
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.base import Model, require_attributes, require_weights
from jaxmodels.modeling.checks import check_dropout_key
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.encoder_inputs import check_encoder_inputs, require_known_positions
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch
from jaxmodels.modeling.user_code.probe import findings_of
from jaxmodels.modeling.user_code.refusals import nan_for_wrong_rows, require_right_results

E = TypeVar("E", bound=EncoderConfig)

TokenMask = Bool[Array, "#batch seq"]  # false for padding
PerToken = Int[Array, "#batch seq"]  # a number for each token, perhaps the same in every row


class Wanted(NamedTuple):
    """The options of a call that change its program."""

    hidden_states: bool
    attentions: bool


class EncoderModel(Model[E]):
    """The call that an encoder has, with a head or without one."""

    input_names: ClassVar[tuple[str, ...]] = ("attention_mask", "position_ids", "token_type_ids")

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls):
            raise JaxModelsError(
                f"Nothing would call {cls.__name__}.forward. Override a part instead: "
                "`embed_sequence` or a block of the jm.Encoder, or a head's `transform`."
            )

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        dropout_key: Key = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Output:
        """Encode a batch, and apply the model's head if it has one.

        Args:
            input_ids: (batch, seq). Under jit, an id outside the vocabulary gives NaN.
            attention_mask: (batch, seq) with 0 for padding. Or a 4-D mask that is added to the
                scores, and then alone says what each token sees.
            token_type_ids: (batch or 1, seq). By default, zeros.
            position_ids: (batch or 1, seq). By default, counted from the first real token. In
                families whose positions start after the padding id, these must start there too.
                Without a mask they may pack a row, as `jm.Encoder.documents` describes.
            inputs_embeds: (batch, seq, hidden_size), in place of `input_ids`.
            dropout_key: A JAX random key turns dropout on, the same way on every mesh.
            output_hidden_states: Also return the input of each block, then `last_hidden_state`.
            output_attentions: Also return the weights of each attention, as (batch, heads, seq,
                seq). This rules the fused kernels out.
        """
        require_weights(self)
        check_dropout_key(dropout_key)
        inputs = _checked(
            self.base_model, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        )
        wanted = Wanted(output_hidden_states, output_attentions)
        forward = partial(_forward, wanted=wanted, version=method_version())
        output, sown = self.layout.run(forward, self, inputs, dropout_key)
        keep_sown(self, sown)
        return output

    @property
    def base_model(self) -> "Encoder":
        """This model without its head."""
        raise NotImplementedError

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        arguments = {name: batch.get(name) for name in self.input_names}
        inputs = _checked(self.base_model, batch["input_ids"], **arguments)
        return {"input_ids": inputs.tokens} | {name: getattr(inputs, name) for name in arguments}

    def _compute(self, inputs: Inputs, wanted: Wanted) -> Output:
        """The output for checked inputs, whose batch divides over the mesh."""
        raise NotImplementedError


class Encoder(EncoderModel[E]):
    """Embeddings and blocks that see both ways. A family's `declare` sets these attributes.

    Attributes:
        embed_tokens: A `jm.Embedding`.
        layers: An `nnx.List` of blocks, each of which maps `(x, context, cache)` to `(x, cache)`.
        rotary: Optionally the config's, or a tuple of several.
        norm: Optionally, applied to the last block's output.
    """

    embed_tokens: Embedding
    layers: BlockStack
    rotary: Rotary | tuple[Rotary, ...] | None = None
    norm: nnx.Module | None = None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "layers" and not isinstance(self.layers, BlockStack):
            super().__setattr__(name, BlockList(self.layers, self.layout))

    def embed_ids(self, ids: Int[Array, "batch seq"]) -> Hidden:
        """Each token's embedding, which is what `inputs_embeds` stands in for."""
        return self.embed_tokens(ids)

    def embed_sequence(self, embeds: Hidden, positions: PerToken, token_types: PerToken) -> Hidden:
        """The first block's input. Override this to add learned positions, types or a norm."""
        return embeds

    def default_positions(self, ids: PerToken | None, token_mask: TokenMask) -> PerToken:
        """Counted from the first real token, so that left padding changes nothing.

        `ids` is None if the call had `inputs_embeds`.
        """
        return positions_from_first_token(token_mask)

    def documents(self, position_ids: PerToken) -> PerToken | None:
        """Which text each token belongs to, in a call that has `position_ids` and no mask.

        The texts of a row don't see each other. By default, each position of 0 begins one. With
        None, a row is always one text.
        """
        return jnp.cumsum(position_ids == 0, axis=1)

    def attention_bias(self, seq: int) -> ScoreBias | None:
        """Override this to add a bias of shape (1, heads, seq, seq) to every layer's scores."""
        return None

    def common_input(self) -> Float[Array, "1 ..."] | None:
        """Override this to give every block the same array, as its `context.common_input`."""
        return None

    def pool(self, first_token: Hidden) -> Float[Array, "batch 1 embed"] | None:
        """Override this to give a `pooler_output`, from each row's first real token."""
        return None

    @property
    def base_model(self) -> "Encoder":
        """This model without its head, which is itself."""
        return self

    def _check_declared(self) -> None:
        require_attributes(self, Encoder, "embed_tokens", "layers")

    def _compute(self, inputs: Inputs, wanted: Wanted) -> Output:
        ids = inputs.tokens if inputs.tokens.ndim == 2 else None
        # Without padding, one row stands for all: XLA takes seconds to fold a large constant.
        token_mask = inputs.token_mask if inputs.has_padding_mask else inputs.token_mask[:1]
        positions = inputs.position_ids
        if positions is None:
            positions = self.default_positions(ids, token_mask)

        embeds = inputs.tokens if ids is None else self.embed_ids(ids)
        x = _first_block_input(self, embeds.astype(self.dtype), positions, inputs.token_type_ids)
        context = _context(self, inputs, positions)._replace(output_attentions=wanted.attentions)
        stack = self.layers(x, context)
        *block_inputs, x = stack.hidden_states
        if self.norm is not None:
            x = self.norm(x)
        x = nan_for_wrong_rows(x, findings_of(self, as_rotaries(self.rotary)), inputs)

        pooled = self.pool(first_token(x, token_mask))
        return Output(
            x,
            hidden_states=(*block_inputs, x) if wanted.hidden_states else None,
            attentions=stack.attentions if wanted.attentions else None,
            pooler_output=None if pooled is None else pooled[:, 0],
        )


def positions_from_first_token(token_mask: TokenMask) -> PerToken:
    first = jnp.argmax(token_mask, axis=1, keepdims=True)
    return jnp.maximum(jnp.arange(token_mask.shape[1]) - first, 0)


def first_token(x: Hidden, token_mask: TokenMask) -> Float[Array, "batch 1 embed"]:
    """Each row's first real token, which stands for the row, as a sequence of one."""
    first = jnp.argmax(token_mask, axis=1)
    return jnp.take_along_axis(x, first[:, None, None], axis=1)


def _checked(
    encoder: Encoder,
    input_ids: ArrayLike | None,
    attention_mask: ArrayLike | None,
    token_type_ids: ArrayLike | None,
    position_ids: ArrayLike | None,
    inputs_embeds: ArrayLike | None = None,
) -> Inputs:
    inputs = check_encoder_inputs(
        encoder.config, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
    )
    if encoder.rotary is None:
        require_known_positions(encoder.config, inputs)
    require_right_results(findings_of(encoder, as_rotaries(encoder.rotary)), encoder.layout, inputs)
    return inputs


@partial(jax.jit, static_argnames=("wanted", "version"))
def _forward(
    model: EncoderModel, inputs: Inputs, key: Key, *, wanted: Wanted, version: Hashable
) -> tuple[Output, Sown]:
    model = with_dropout_key(model, key)
    output = model._compute(inputs.padded(model.layout), wanted)
    trim = partial(model.layout.trim, batch=len(inputs.tokens))
    return jax.tree.map(trim, output), sown_in(model)


def _first_block_input(
    encoder: Encoder, embeds: Hidden, positions: PerToken, token_types: PerToken | None
) -> Hidden:
    if token_types is None:
        token_types = jnp.zeros((1, embeds.shape[1]), jnp.int32)
    elif encoder.config.type_vocab_size == 0:
        # Traced token types can't be refused, so those that the model would ignore give NaN.
        embeds = jnp.where(token_types[..., None] == 0, embeds, jnp.nan)
    return encoder.embed_sequence(embeds, positions, token_types)


def _context(encoder: Encoder, inputs: Inputs, positions: PerToken) -> Context:
    """What each token sees: all of its own text, within any window of the layer."""
    shape = inputs.token_mask.shape
    documents = None
    if inputs.position_ids is not None and inputs.attention_mask is None:
        documents = encoder.documents(inputs.position_ids)
    if documents is not None:
        documents = jnp.broadcast_to(documents, shape).astype(jnp.int32)
    positions = jnp.broadcast_to(positions, shape)

    return Context(
        tokens=TokenSlots(inputs.token_mask, inputs.slots, documents),
        rotations=tuple(rotary(positions, documents) for rotary in as_rotaries(encoder.rotary)),
        mask=inputs.score_mask,
        bias=encoder.attention_bias(shape[1]),
        common_input=encoder.common_input(),
        is_causal=False,
        padding_is_last=not inputs.has_padding_mask,
    )
