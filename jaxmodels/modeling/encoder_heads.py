"""An encoder with a head: for masked tokens, for classes of rows or of tokens, or for answers.

A family subclasses each head that it has, and names its `encoder_class`. Every head is the same
three steps: call the encoder, `transform` its hidden states, and project them to float32 logits.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling import tasks
from jaxmodels.modeling.encoder import E, Encoder, EncoderModel, TokenMask, Wanted, first_token
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role


class EncoderWithHead(EncoderModel[E]):
    """An encoder and a head. For more layers, override `declare_transform` and `transform`.

    Attributes:
        encoder_class: The `jm.Encoder`. Its `config_class` and `checkpoint_names` are the defaults.
        base_model_prefix: The attribute that holds the encoder, as checkpoints name it.
    """

    encoder_class: ClassVar[type[Encoder]]
    base_model_prefix: ClassVar[str] = "model"

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        if "encoder_class" in vars(cls):
            _take_defaults_from_encoder(cls)

    def declare(self, make: Builder) -> None:
        encoder = self.nested(self.encoder_class, make, self._encoder_config)
        setattr(self, self.base_model_prefix, encoder)
        self.declare_transform(make.with_role(Role.POOLER))

    def declare_transform(self, make: Builder) -> None:
        """Create the modules that `transform` uses. Beside LoRA, they train with a classifier."""

    def transform(self, x: Hidden) -> Hidden:
        """Override this for what comes between the encoder and the head's last layer.

        It must treat each token by itself, since a task may give it only some of them.
        """
        return x

    @property
    def base_model(self) -> Encoder:
        """This model without its head."""
        return getattr(self, self.base_model_prefix)

    @property
    def _encoder_config(self) -> E:
        return self.config

    def _compute(self, inputs: Inputs, wanted: Wanted) -> Output:
        tokens = "input_ids" if inputs.tokens.ndim == 2 else "inputs_embeds"
        # Through the encoder's own call, as the losses and tasks go, in case that is overridden.
        output = self.base_model(
            **{tokens: inputs.tokens},
            attention_mask=inputs.attention_mask,
            token_type_ids=inputs.token_type_ids,
            position_ids=inputs.position_ids,
            output_hidden_states=wanted.hidden_states,
            output_attentions=wanted.attentions,
        )
        return self._with_logits(output, inputs.token_mask)

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        raise NotImplementedError


class MaskedLM(EncoderWithHead[E]):
    """An encoder with `logits` over the vocabulary at each position.

    Attributes:
        lm_head: A `jm.Embedding`, or None if the config ties it to the encoder's embedding matrix.
        lm_head_bias: Optionally, a parameter to add to the logits.
    """

    task: ClassVar[tasks.Task] = tasks.MaskedToken()

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self._declare_head(make)

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on `transform`'s result."""
        table = self.base_model.embed_tokens if self.lm_head is None else self.lm_head
        return Head(table, getattr(self, "lm_head_bias", None), self.config.vocab_size)

    def _declare_head(self, make: Builder) -> None:
        vocab = Axis("vocab", self.config.vocab_size)
        embed = Axis("embed", self.config.hidden_size)
        self.lm_head = None if self.config.tie_word_embeddings else Embedding(make, vocab, embed)

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        return output.replace(logits=self.head(self.transform(output.last_hidden_state)))


class SequenceClassifier(EncoderWithHead[E]):
    """An encoder with `logits` over `config.labels` for each row, from its `classifier`."""

    classifier: Callable[[Hidden, DTypeLike], jax.Array]  # by default, a `jm.Linear`

    task = tasks.SequenceClassification()

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self._declare_classifier(make)

    def pool(self, output: Output, token_mask: TokenMask) -> Float[Array, "batch embed"]:
        """The vector that stands for each row. By default, its first real token's."""
        return first_token(output.last_hidden_state, token_mask)[:, 0]

    def _declare_classifier(self, make: Builder) -> None:
        self.classifier = label_projection(make, self.config.hidden_size, len(self.config.labels))

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        pooled = self.pool(output, token_mask)[:, None]  # layers take a sequence
        return output.replace(logits=self.classifier(self.transform(pooled), jnp.float32)[:, 0])


class TokenClassifier(EncoderWithHead[E]):
    """An encoder with `logits` over `config.labels` at each position, from its `classifier`."""

    task = tasks.TokenClassification()

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.classifier = label_projection(make, self.config.hidden_size, len(self.config.labels))

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        logits = self.classifier(self.transform(output.last_hidden_state), jnp.float32)
        return output.replace(logits=logits)


class QuestionAnswerer(EncoderWithHead[E]):
    """An encoder with `start_logits` and `end_logits` for an answer, from its `qa_outputs`."""

    task = tasks.QuestionAnswering()

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.qa_outputs = label_projection(make, self.config.hidden_size, 2)

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        logits = self.qa_outputs(self.transform(output.last_hidden_state), jnp.float32)
        return output.replace(start_logits=logits[..., 0], end_logits=logits[..., 1])


def label_projection(make: Builder, width: int, count: int, role: Role = Role.TASK_HEAD) -> Linear:
    """A head's last layer, with a logit for each of `count` labels."""
    return Linear(make.with_role(role), [Axis("embed", width)], [Axis("label", count)], bias=True)


def _take_defaults_from_encoder(cls: type[EncoderWithHead]) -> None:
    if "config_class" not in vars(cls):
        cls.config_class = cls.encoder_class.config_class
    names = vars(cls).get("checkpoint_names", cls.encoder_class.checkpoint_names)
    # `fresh="head"` may create each module outside the encoder that a checkpoint lacks.
    outside_the_encoder = rf"^(?!{re.escape(cls.base_model_prefix)}\.)\w+"
    cls.checkpoint_names = replace(names, fresh={"head": outside_the_encoder, **names.fresh})
