"""Several adapters in one model, for a batch whose rows each use their own.

They lie side by side along the rank, and a row zeroes the ranks that aren't its adapter's.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.linear import Factors, Switchable
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.lora.adapt import is_in_experts, is_lora, lora_modules, require_lora, with_lora
from jaxmodels.lora.layer import DoraLinear, LoraLinear
from jaxmodels.modeling.base import M, Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.sharding.parameters import find_nodes, map_nodes
from jaxmodels.sharding.tensors import Tensor, fill, to_tensors


class SwitchedLoraLinear(Switchable, LoraLinear):
    """LoRA in which each row uses only some of the ranks."""

    def __init__(self, layer: LoraLinear) -> None:
        projections = dict(layer.projections)
        super().__init__(layer.base(), projections, layer.rank, layer.alpha, dropout=0.0)
        self.lora_A = layer.lora_A
        self.lora_B = layer.lora_B
        self.ranks = nnx.data(None)

    @property
    def factors(self) -> Factors:
        return super().factors._replace(ranks=self.ranks)

    def _times_a(self, x: jax.Array) -> jax.Array:
        assert self.ranks is not None  # the stack calls `using` first
        narrow = super()._times_a(x)
        is_used = self.ranks.reshape(len(self.ranks), *[1] * (narrow.ndim - 2), -1)
        return jnp.where(is_used, narrow, 0)


class _PlacedAdapter(NamedTuple):
    tensors: Mapping[str, Tensor]
    ranks: slice  # its place among those of all adapters
    scale: float


def with_adapters(model: M, adapted: Mapping[str, M]) -> tuple[M, np.ndarray]:
    """`model` with the LoRA of each of `adapted`, and for each of those which ranks it owns.

    The first row of that table is for the base model, which owns none.
    """
    for name, adapted_model in adapted.items():
        _require_switchable(name, adapted_model, model)
        _require_finite(name, adapted_model)
    models = list(adapted.values())
    layers = [require_lora(adapted_model) for adapted_model in models]
    edges = [0, *accumulate(layer.rank for layer in layers)]
    total_rank = edges[-1]
    modules = {module for adapted_model in models for module in lora_modules(adapted_model)}
    # Each adapter's scale goes into its B, so the joint one is 1.
    joint = with_lora(model, modules, rank=total_rank, alpha=total_rank, dropout=0.0)

    if not model.is_abstract:
        adapters = [
            _PlacedAdapter(to_tensors(adapted_model), slice(*span), layer.alpha / layer.rank)
            for adapted_model, layer, span in zip(models, layers, pairwise(edges), strict=True)
        ]
        shapes = {path: tensor.shape for path, tensor in to_tensors(joint).items() if is_lora(path)}
        tensors = {
            path: Tensor(shape, np.dtype("float32"), partial(_side_by_side, adapters, path, shape))
            for path, shape in shapes.items()
        }
        joint = fill(joint, tensors)

    switched = map_nodes(lambda _, layer: SwitchedLoraLinear(layer), joint, LoraLinear)
    rank_owners = np.searchsorted(edges, np.arange(total_rank), "right")
    return switched, rank_owners == np.arange(len(edges))[:, None]


def _side_by_side(
    adapters: Sequence[_PlacedAdapter], path: str, shape: tuple[int, ...]
) -> np.ndarray:
    """An A or a scaled B of all the adapters, with zeros for those that leave its layer alone."""
    joint = np.zeros(shape, np.float32)
    for tensors, ranks, scale in adapters:
        if path not in tensors:
            continue
        if path.endswith("lora_A"):
            joint[ranks] = tensors[path].read()
        else:
            joint[:, ranks] = tensors[path].read() * scale
    return joint


def _require_finite(name: str, adapted: Model) -> None:
    """Every row is multiplied by every adapter's B, and zero times NaN is NaN in all of them."""
    if adapted.is_abstract:
        return
    layer = require_lora(adapted)
    largest = float(jnp.finfo(adapted.dtype).max)
    for path, tensor in to_tensors(adapted).items():
        if not is_lora(path):
            continue
        scale = layer.alpha / layer.rank if path.endswith("lora_B") else 1.0
        if not float(np.abs(tensor.read()).max()) * scale <= largest:  # false for NaN too
            raise JaxModelsError(
                f"The adapter {name!r} has values in {path} that aren't finite in {adapted.dtype}. "
                "Its training has probably diverged: use an earlier checkpoint of it."
            )


def _require_switchable(name: str, adapted: Model, base: Model) -> None:
    if obstacle := _obstacle_to_switching(adapted, base):
        raise JaxModelsError(
            f"The adapter {name!r} {obstacle}, so it can't share a batch with others. "
            "Load it as the model itself."
        )


def _obstacle_to_switching(adapted: Model, base: Model) -> str | None:
    layers = find_nodes(adapted, LoraLinear)
    if any(isinstance(layer, DoraLinear) for layer in layers.values()):
        return "uses DoRA"
    if adapted.modules_to_save or adapted.config != base.config:
        return "replaces whole weights"
    if any(map(is_in_experts, layers.values())):
        return "changes experts"
    stacks = find_nodes(
        adapted if isinstance(adapted, EncoderDecoder) else without_head(adapted), BlockStack
    ).values()
    if sum(len(find_nodes(stack, LoraLinear)) for stack in stacks) < len(layers):
        return "changes layers outside the decoder's blocks"
    return None
