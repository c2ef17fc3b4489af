"""The contract of an encoder, with or without a head."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
from jaxtyping import ArrayLike

from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.intermediates import Sown, keep_sown, method_version, sown_in
from jaxmodels.modeling.base import C, Model, require_weights
from jaxmodels.modeling.checks import check_encoder_inputs
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.tasks import Batch


class Encoder(Model[C]):
    """A family implements `forward`, and each of its heads states a `task`."""

    input_names = ("attention_mask", "position_ids", "token_type_ids")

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
    ) -> Output:
        """Encode a batch.

        Args:
            input_ids: (batch, seq). Under jit, an id outside the vocabulary gives NaN.
            attention_mask: (batch, seq) with 0 for padding, or a 4-D mask to add to the scores.
            token_type_ids: (batch or 1, seq). By default, zeros.
            position_ids: (batch or 1, seq). By default, counted from the first real token. In
                families whose positions start after the padding id, these must start there too.
            inputs_embeds: (batch, seq, hidden_size), in place of `input_ids`.
            dropout_key: A JAX random key turns dropout on, the same way on every mesh.
            output_hidden_states: Also return the input of each block, then `last_hidden_state`.
        """
        require_weights(self)
        given = (input_ids, attention_mask, position_ids, inputs_embeds, token_type_ids)
        inputs = check_encoder_inputs(self.config, *given, dropout_key)
        forward = partial(_forward, keep_states=output_hidden_states, version=method_version())
        output, sown = self.layout.run(forward, self, inputs, dropout_key)
        keep_sown(self, sown)
        return output

    def forward(self, inputs: Inputs, key: Key) -> Output:
        """The computation itself, on checked inputs whose batch divides over the mesh.

        Each `jm.Dropout` already has its own key. `key` is for any other draws.
        """
        raise NotImplementedError

    @property
    def base_model(self) -> "Encoder":
        """This model without its head."""
        return self

    def check_batch(self, batch: Batch) -> dict[str, Any]:
        mask, positions, types = map(batch.get, self.input_names)
        inputs = check_encoder_inputs(
            self.config, batch["input_ids"], mask, positions, None, types, None
        )
        return {"input_ids": inputs.tokens} | {n: getattr(inputs, n) for n in self.input_names}


@partial(jax.jit, static_argnames=("keep_states", "version"))
def _forward(
    model: Encoder, inputs: Inputs, key: Key, *, keep_states: bool, version: Hashable
) -> tuple[Output, Sown]:
    model = with_dropout_key(model, key)
    output = model.forward(inputs.padded(model.layout), key)
    output = output if keep_states else output.replace(hidden_states=None)
    trim = partial(model.layout.trim, batch=len(inputs.tokens))
    return jax.tree.map(trim, output), sown_in(model)
