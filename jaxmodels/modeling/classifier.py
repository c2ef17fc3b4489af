"""A sequence classifier on any decoder, such as a reward model. `jm.register` derives each one."""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling.base import C, Model
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.labels import label_problems
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch, SequenceClassification
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role


class DecoderClassifier(Model[C]):
    """`logits` over `config.labels` for each row, from its last token: the one that sees all."""

    decoder_class: ClassVar[type[Decoder]]
    task = SequenceClassification()
    input_names = Decoder.input_names

    def declare(self, make: Builder) -> None:
        config = self.config
        problems = label_problems(config.labels, config.problem_type)
        if problems:
            raise JaxModelsError(f"This {type(config).__name__} has no classifier:", problems)
        embed = Axis("embed", config.hidden_size)
        labels = Axis("label", len(config.labels))
        self.model = self.nested(self.decoder_class, make, config)
        self.score = Linear(make.with_role(Role.TASK_HEAD), [embed], [labels], bias=False)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        dropout_key: Key = None,
    ) -> Output:
        """Compute float32 logits, and all that the bare model does from the same arguments."""
        output = self.model(
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            dropout_key=dropout_key,
        )
        ids = None if input_ids is None else jnp.asarray(input_ids)
        mask = None if attention_mask is None else jnp.asarray(attention_mask)
        logits = self.layout.run(_logits, self, output.last_hidden_state, ids, mask)
        return output.replace(logits=logits)

    @property
    def base_model(self) -> Decoder:
        """This model without its head."""
        return self.model

    def check_batch(self, batch: Batch) -> dict[str, jax.Array | None]:
        return self.model.check_batch(batch)


@jax.jit
def _logits(
    model: DecoderClassifier, hidden: jax.Array, ids: jax.Array | None, mask: jax.Array | None
) -> jax.Array:
    is_text = Inputs(hidden, mask, None, None).token_mask
    if ids is not None and model.config.pad_token_id is not None:
        is_text &= ids != model.config.pad_token_id  # as in transformers, even where it is EOS too
    last = jnp.argmax(is_text * jnp.arange(hidden.shape[1]), axis=1)
    last_hidden = jnp.take_along_axis(hidden, last[:, None, None], axis=1)
    return model.score(last_hidden, jnp.float32)[:, 0]


def classifier_name(decoder_name: str) -> str:
    return f"{decoder_name.removesuffix('Model')}ForSequenceClassification"


def classifier_class(decoder: type[Decoder]) -> type[DecoderClassifier]:
    """The classifier on this decoder. It is kept as `decoder.Classifier`, where pickle finds it."""
    if "Classifier" in vars(decoder):  # and not only a parent's
        return decoder.Classifier
    names = decoder.checkpoint_names

    class Classifier(DecoderClassifier):
        __doc__ = DecoderClassifier.__doc__
        decoder_class = decoder
        config_class = decoder.config_class
        checkpoint_names = replace(names, fresh={**names.fresh, "head": r"^score\."})

    Classifier.__name__ = classifier_name(decoder.__name__)
    Classifier.__qualname__ = f"{decoder.__qualname__}.Classifier"
    Classifier.__module__ = decoder.__module__
    decoder.Classifier = Classifier
    return Classifier
