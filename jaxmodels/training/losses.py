"""Losses for `loss=`, beside the one that a model's head implies."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError, is_number
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.experts import load_balancing_loss
from jaxmodels.layers.serialized.loss import IGNORED, next_token_losses
from jaxmodels.lora.adapt import is_lora, lora_layers, without_lora
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.decoder import require_language_head
from jaxmodels.modeling.outputs import Output
from jaxmodels.training.precision import configured

_ENTRIES = ("input_ids", "attention_mask", "labels")
# A variable of the context, so that it also reaches a `dpo_loss` that a user's own loss calls.
_default_reference: ContextVar[Model | None] = ContextVar("default_reference", default=None)


def dpo_loss(
    model: Any,
    batch: Mapping[str, jax.Array],
    key: Key = None,
    *,
    beta: float = 0.1,
    reference: Any = None,
    dropout: bool = False,
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Direct preference optimization (Rafailov et al., 2023). Bind options with `partial`.

    Args:
        model: A language model.
        batch: `input_ids`, `attention_mask` and `labels` for the chosen answers, and the same three
            with the prefix `rejected_`. All have one shape, and a prompt's labels are -100.
        key: For dropout. With one, a mixture adds any load-balancing loss that its config asks for.
        beta: The higher, the nearer the model stays to the reference.
        reference: The model before training. If only LoRA trains, leave it out. In training it
            is then the model that training began with, and elsewhere the one without its adapter.
        dropout: Whether to apply it to the model. As in trl it is off, since its noise would pass
            for a preference.

    Returns:
        Each pair's loss and weight, and the metrics `reward_margin` and `reward_accuracy`.
    """
    if not is_number(beta, 1e-30):
        raise JaxModelsError(f"beta must be above 0, not {beta!r}.")
    if unused := [name for name in batch if name.removeprefix("rejected_") not in _ENTRIES]:
        raise JaxModelsError(f"DPO would ignore the batch's {unused[0]}. Leave it out.")
    if reference is None:
        reference = _default_reference.get()
    if reference is None and not lora_layers(model):
        raise JaxModelsError("Without LoRA, DPO needs the model before training as its reference.")
    if reference is None and model.modules_to_save:
        raise JaxModelsError(
            f"This adapter replaced {model.modules_to_save[0]}, so DPO needs the model before "
            "training as its reference."
        )
    reference = without_lora(model) if reference is None else reference
    for each in (model, reference):
        require_language_head(each)
    # In one dtype, or rounding alone would make the two differ.
    reference = jax.lax.stop_gradient(configured(reference, model.dtype, False))
    policy = with_dropout_key(model, key if dropout else None)

    ids, mask, labels = (_pairs(batch, name) for name in _ENTRIES)
    balancing = 0 if key is None else model.config.load_balancing_weight
    output = policy.model(ids, mask, **({"output_router_logits": True} if balancing else {}))
    rewards = beta * (
        _log_probabilities(policy, output, labels)
        - _log_probabilities(reference, reference.model(ids, mask), labels)
    )
    margin = rewards[::2] - rewards[1::2]
    has_answer = (batch["labels"] != IGNORED).any(axis=1)
    metrics = {"reward_margin": margin, "reward_accuracy": margin > 0}
    losses = -jax.nn.log_sigmoid(margin)
    if balancing:
        top_k = model.config.num_experts_per_tok
        losses += balancing * load_balancing_loss(output.router_logits, top_k, mask)
    return losses, has_answer, metrics


@contextmanager
def default_reference(model: Model | None) -> Iterator[None]:
    """The reference of any `dpo_loss` that is given none."""
    token = _default_reference.set(model)
    try:
        yield
    finally:
        _default_reference.reset(token)


def start_to_keep(
    loss: Callable, trainable: dict[str, jax.Array], frozen: Model
) -> dict[str, jax.Array] | None:
    """A copy of `trainable`, unless taking LoRA off gives the starting model back anyway."""
    has_reference = isinstance(loss, partial) and loss.keywords.get("reference") is not None
    if has_reference or not lora_layers(frozen):
        return None
    ups = [array for path, array in trainable.items() if path.endswith(".lora_B")]
    if all(map(is_lora, trainable)) and len(ups) == len(lora_layers(frozen)):
        is_new = _are_zero(ups)
        if not isinstance(is_new, jax.core.Tracer) and is_new:
            return None
    return jax.tree.map(jnp.copy, trainable)


@jax.jit
def _are_zero(arrays: list[jax.Array]) -> jax.Array:
    return ~jnp.stack([array.any() for array in arrays]).any()


def require_fixed_reference(loss: Any, trainable: Iterable[str]) -> None:
    """The weights without the adapter can be the reference only if they don't train."""
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    is_implicit = function is dpo_loss and options.get("reference") is None
    if is_implicit and not all(map(is_lora, trainable)):
        raise JaxModelsError(
            "Unless only LoRA trains, DPO needs the model before training as its reference."
        )


def _pairs(batch: Mapping[str, jax.Array], name: str) -> jax.Array:
    """Chosen and rejected rows in turn, so that a pair stays on one device."""
    shape = batch["input_ids"].shape
    for each in (names := (name, f"rejected_{name}")):
        if each not in batch or batch[each].shape != shape:
            raise JaxModelsError(f"A batch for DPO needs {each}, of the shape {shape}.")
    return jnp.stack([batch[each] for each in names], axis=1).reshape(-1, shape[1])


def _log_probabilities(model: Any, output: Output, labels: jax.Array) -> jax.Array:
    return -next_token_losses(model.head, output.last_hidden_state, labels).sum(axis=1)
