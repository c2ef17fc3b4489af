"""The reference model: the model as training began, which an objective may measure against.

Under LoRA, it shares the frozen weights with the model that trains, so it takes almost no memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, cast

import jax
import jax.numpy as jnp
from flax import struct

from jaxmodels.errors import JaxModelsError
from jaxmodels.lora.adapt import is_lora, lora_layers, without_lora
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.training.trainable import Weights, for_training, join_trainable

_default_reference: ContextVar[Model | None] = ContextVar("default_reference", default=None)


class Reference(struct.PyTreeNode):
    """What an objective keeps, to have its reference in each step.

    Attributes:
        model: A whole model to use.
        initial_weights: Or the trainable weights as training began.
        keeps_lora: Whether LoRA that was trained before is part of the reference.
    """

    model: Model | None = None
    initial_weights: Weights | None = None
    keeps_lora: bool = struct.field(pytree_node=False, default=True)

    def as_training_begins(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        """This reference, with what it needs to stay `model` while that one trains."""
        trains_only_lora = all(map(is_lora, trainable)) and not model.modules_to_save
        if self.model is None and not trains_only_lora:
            return self.replace(model=model)  # whose base's weights are about to change
        return self.remembering_lora(trainable, frozen)

    def remembering_lora(self, trainable: Weights, frozen: Model) -> Self:
        """This reference, with a copy of `trainable` as its `initial_weights` if it needs them.

        It needs them where switching LoRA off wouldn't give the model that training begins with:
        when the LoRA has been trained before, or isn't exactly what trains.
        """
        if self.model is not None or not self.keeps_lora or not lora_layers(frozen):
            return self
        if _is_only_new_lora(trainable, frozen):
            return self
        return self.replace(initial_weights=jax.tree.map(jnp.copy, trainable))

    def of(self, policy: Model) -> Model | None:
        """The reference for the model that is training. None means that model without its LoRA."""
        if self.initial_weights is not None:
            return join_trainable(self.initial_weights, policy)
        return self.model


def fixed_reference(policy: Model, reference: Model | None) -> CausalLM:
    """The reference, or else the policy's base, without gradients and in the policy's dtype.

    In another dtype, rounding alone would make the two models differ.
    """
    if reference is None:
        reference = _base_of(policy)
    require_language_head(reference)
    reference = for_training(reference, policy.dtype, rematerialize=False)
    return cast(CausalLM, jax.lax.stop_gradient(reference))


def _base_of(policy: Model) -> Model:
    if not lora_layers(policy):
        raise JaxModelsError("Without LoRA, DPO needs the model before training as its reference.")
    if policy.modules_to_save:
        raise JaxModelsError(
            f"This adapter replaced {policy.modules_to_save[0]}, so DPO needs the model before "
            "training as its reference."
        )
    return without_lora(policy)


@contextmanager
def using_default_reference(model: Model | None) -> Iterator[None]:
    """Offer a reference to any of our losses that a user's own loss calls within this block."""
    token = _default_reference.set(model)
    try:
        yield
    finally:
        _default_reference.reset(token)


def default_reference() -> Model | None:
    return _default_reference.get()


def _is_only_new_lora(trainable: Weights, frozen: Model) -> bool:
    """Whether all of LoRA trains and nothing else, and it adds nothing to the model yet."""
    lora_b = [array for path, array in trainable.items() if path.endswith(".lora_B")]
    if not all(map(is_lora, trainable)) or len(lora_b) != len(lora_layers(frozen)):
        return False
    are_zero = _are_zero(lora_b)
    return not isinstance(are_zero, jax.core.Tracer) and bool(are_zero)


@jax.jit
def _are_zero(arrays: list[jax.Array]) -> jax.Array:
    return ~jnp.stack([array.any() for array in arrays]).any()
