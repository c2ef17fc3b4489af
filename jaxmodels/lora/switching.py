"""Several adapters in one model, for a batch whose rows each use their own.

They lie side by side along the rank, and a row zeroes the ranks that aren't its adapter's.
"""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.linear import Switchable
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.lora.adapt import is_lora, lora_modules, require_lora, with_lora
from jaxmodels.lora.layer import DoraLinear, LoraLinear
from jaxmodels.modeling.base import M, Model
from jaxmodels.sharding.parameters import find_nodes, map_nodes
from jaxmodels.sharding.tensors import Tensor, fill, to_tensors


class SwitchedLoraLinear(Switchable, LoraLinear):
    def __init__(self, layer: LoraLinear) -> None:
        super().__init__(layer.base(), dict(layer.parts), layer.rank, layer.alpha, dropout=0.0)
        self.lora_A, self.lora_B, self.ranks = layer.lora_A, layer.lora_B, nnx.data(None)

    def _down(self, x: jax.Array) -> jax.Array:
        narrow, ranks = super()._down(x), self.ranks
        assert ranks is not None
        return jnp.where(ranks.reshape(len(ranks), *[1] * (narrow.ndim - 2), -1), narrow, 0)


def with_adapters(model: M, adapted: Mapping[str, M]) -> tuple[M, np.ndarray]:
    """`model` with the LoRA of each of `adapted`, and for each of those which ranks it owns.

    The first row of that table is for the base model, which owns none.
    """
    for name, each in adapted.items():
        _require_switchable(name, each, model)
        _require_finite(name, each)
    edges = [0, *accumulate(require_lora(each).rank for each in adapted.values())]
    modules = {module for each in adapted.values() for module in lora_modules(each)}
    joint = with_lora(model, modules, rank=edges[-1], alpha=edges[-1], dropout=0.0)
    parts = [
        (to_tensors(each), slice(*span), require_lora(each).alpha / require_lora(each).rank)
        for each, span in zip(adapted.values(), pairwise(edges), strict=True)
    ]
    tensors = {
        name: Tensor(wanted.shape, np.dtype("float32"), partial(_joined, name, wanted.shape, parts))
        for name, wanted in to_tensors(joint).items()
        if is_lora(name)
    }
    joint = joint if model.is_abstract else fill(joint, tensors)
    owner = np.searchsorted(edges, np.arange(edges[-1]), "right")
    switched = map_nodes(lambda _, layer: SwitchedLoraLinear(layer), joint, LoraLinear)
    return switched, owner == np.arange(len(edges))[:, None]


def _joined(name: str, shape: tuple[int, ...], parts: list[tuple]) -> np.ndarray:
    """An A or a scaled B of all the adapters, with zeros for those that leave its layer alone."""
    joined = np.zeros(shape, np.float32)
    for tensors, ranks, scale in parts:
        if name in tensors and name.endswith("lora_A"):
            joined[ranks] = tensors[name].read()
        elif name in tensors:
            joined[:, ranks] = tensors[name].read() * scale
    return joined


def _require_finite(name: str, adapted: Model) -> None:
    """Every row is multiplied by every adapter's B, and zero times NaN would spoil them all."""
    if adapted.is_abstract:
        return
    layer, largest = require_lora(adapted), float(jnp.finfo(adapted.dtype).max)
    for path, tensor in to_tensors(adapted).items():
        if not is_lora(path):
            continue
        scale = layer.alpha / layer.rank if path.endswith("lora_B") else 1.0
        if not float(np.abs(tensor.read()).max()) * scale <= largest:
            raise JaxModelsError(
                f"The adapter {name!r} has values in {path} that aren't finite in {adapted.dtype}. "
                "Its training has probably diverged: use an earlier checkpoint of it."
            )


def _require_switchable(name: str, adapted: Any, base: Any) -> None:
    blocks = tuple(f"{path}." for path in find_nodes(adapted.model, BlockStack))
    layers = find_nodes(adapted, LoraLinear)
    reasons = {
        "uses DoRA": any(isinstance(layer, DoraLinear) for layer in layers.values()),
        "replaces whole weights": adapted.modules_to_save or adapted.config != base.config,
        "changes experts": any("expert" in layer.weight.axes for layer in layers.values()),
        "changes layers outside the decoder's blocks": not all(
            path.removeprefix("model.").startswith(blocks) for path in layers
        ),
    }
    for reason in filter(reasons.get, reasons):
        raise JaxModelsError(
            f"The adapter {name!r} {reason}, so it can't share a batch with others. "
            "Load it as the model itself."
        )
