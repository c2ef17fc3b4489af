"""The contract of a language model: a `Decoder`, and a head from its hidden states to logits."""

from typing import Any, ClassVar

import jax
from jaxtyping import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.intermediates import keep_sown, sown_in
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.state.cache import (
    Cache,
)
from jaxmodels.modeling.base import C, Model, require_attributes
from jaxmodels.modeling.checks import (
    check_dropout_key,
)
from jaxmodels.modeling.decoder import Decoder, decoder_context_length
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, NextToken, Task
from jaxmodels.modeling.user_code.refusals import (
    require_no_override,
)
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class CausalLM(Model[C]):
    """A decoder with an output head. A family's `declare` sets these attributes.

    To scale or soft-cap the logits, override `head`. Generation, training and scoring refuse a
    subclass whose own `__call__` computes anything else, since they couldn't follow it.

    Attributes:
        model: A `jm.Decoder`, made with `self.nested`.
        lm_head: A `jm.Embedding`, or None to tie the head to the decoder's embedding matrix.
        lm_head_bias: Optionally, a parameter to add to the logits.
    """

    model: Decoder
    lm_head: Embedding | None  # None when tied, so that the matrix is one leaf with one gradient

    task: ClassVar[Task] = NextToken()
    input_names: ClassVar[tuple[str, ...]] = Decoder.input_names
    decoder_class: ClassVar[type[Decoder]] = Decoder

    def declare(self, make: Builder) -> None:
        """By default, a `decoder_class` and a head, which is tied if the config says so."""
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.model = self.nested(self.decoder_class, make, config)
        self.lm_head = None if config.tie_word_embeddings else Embedding(make, vocab, embed)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        cache: Cache | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        output_router_logits: bool = False,
        dropout_key: Key = None,
    ) -> Output:
        """Compute float32 logits, and all that the bare model does from the same arguments."""
        return self._with_logits(
            dropout_key,
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            output_router_logits=output_router_logits,
        )

    def _with_logits(self, dropout_key: Key, *args: Any, **options: Any) -> Output:
        """Call the decoder with these arguments, and then the head."""
        check_dropout_key(dropout_key)
        decoder = with_dropout_key(self.model, dropout_key)
        output = decoder(*args, **options)
        if decoder is not self.model:
            keep_sown(self.model, sown_in(decoder))
        return output.replace(logits=self._head_logits(output.last_hidden_state))

    def _head_logits(self, hidden: Hidden) -> jax.Array:
        return self.layout.run(_logits, self.head, hidden)

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on hidden states.

        A subclass may return `super().head.replace(scale=..., softcap=...)`.
        """
        table = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return Head(table, getattr(self, "lm_head_bias", None), self.config.vocab_size)

    def _check_declared(self) -> None:
        name = type(self).__name__
        if type(self).head is CausalLM.head:
            require_attributes(self, CausalLM, "model", "lm_head")
        if isinstance(getattr(self, "lm_head", None), Linear):
            raise JaxModelsError(
                f"{name}'s lm_head must be a jm.Embedding, whose rows are the vocabulary."
            )
        if hasattr(self, "embed_ids") or hasattr(self, "embed_sequence"):
            raise JaxModelsError(
                f"Move embed_ids and embed_sequence from {name} to its jm.Decoder, which uses them."
            )

    def new_cache(self, batch_size: int, capacity: int, *, sliding: bool = True) -> Cache:
        """An empty cache, as from `jm.Decoder.new_cache`."""
        return self.model.new_cache(batch_size, capacity, sliding=sliding)

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        return self.model.check_batch(batch)


def without_head(model: Model) -> Model:
    """The decoder or encoder under a model's head, or the model itself if it has none."""
    return model.model if isinstance(model, CausalLM) else getattr(model, "base_model", model)


def context_length(model: Model) -> int:
    """The most tokens in a row that any model is meant for."""
    bare = without_head(model)
    if isinstance(bare, Decoder):
        return decoder_context_length(bare)
    return model.config.max_sequence_length


def require_language_head(model: Model) -> None:
    if not isinstance(model, CausalLM):
        raise JaxModelsError(f"A {type(model).__name__} has no language head to predict tokens.")
    require_no_override(model)


@jax.jit
def _logits(head: Head, x: Hidden) -> jax.Array:
    return head(x)
