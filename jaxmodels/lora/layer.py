"""LoRA (Hu et al., 2021): a linear layer whose weight is changed by a product of low rank."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmodels.kernels.dot import precision_for
from jaxmodels.kernels.matmul import matmul
from jaxmodels.layers.dropout import Dropout, dropout, named_key
from jaxmodels.layers.linear import Factors, Linear
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, with_value
from jaxmodels.sharding.stacking import one_of


class _InputDropout(Dropout):
    def key_name(self, path: str) -> str:
        """Without its layer's name, since the mesh decides which projections are fused."""
        return path.rsplit(".", 2)[0]


class _FusedAxis(NamedTuple):
    """The output axis along which a layer holds several projections."""

    dim: int
    projections: list[str]  # that each entry belongs to
    is_adapted: np.ndarray  # whether each entry has LoRA

    def spread(self, x: jax.Array) -> jax.Array:
        """From only the adapted entries, as B has them, to all. The others get arbitrary values."""
        return jnp.take(x, np.maximum(np.cumsum(self.is_adapted) - 1, 0), self.dim)


class LoraLinear(Linear):
    """W x + alpha / rank * B A x. A is split like W's inputs, and B like its outputs.

    In a fused layer, `projections` has those to change. Each has a B of its own, and maps to the
    one whose A it uses. A and B start abstract.
    """

    def __init__(
        self, base: Linear, projections: Mapping[str, str], rank: int, alpha: float, dropout: float
    ) -> None:
        self.weight = base.weight
        self.bias = base.bias
        self.layout = base.layout
        self.rank = rank
        self.alpha = alpha
        self.projections = tuple(projections.items())
        self.dropout = _InputDropout(dropout)

        outputs, inputs = base.weight.declaration.groups
        ranks = [Axis("rank", rank)]
        sizes = {name: size for axis in outputs for name, size in axis.parts if name in projections}
        adapted_outputs = [Axis.fused(**sizes) if axis.parts else axis for axis in outputs]
        a_owners = [Axis.fused(**dict.fromkeys(projections.values(), 1))] if sizes else []
        fan_in = base.weight.declaration.parts[0].file_shape[1]
        make = replace(self._builder(), stddev=(3 * fan_in) ** -0.5)  # as in peft
        self.lora_A = make.normal(a_owners + ranks, inputs)
        self.lora_B = make.constant(0, adapted_outputs, ranks)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        y = super().__call__(x, dtype)
        return y + self._change(x, y.dtype)

    def partial(self, x: jax.Array) -> PartialSum:
        return super().partial(x) + self._change(x, x.dtype)

    @property
    def factors(self) -> Factors:
        return Factors(self.weight[...], self._scaled_b()[...], self.lora_A[...])

    def base(self) -> Linear:
        """The layer without LoRA, with the same arrays."""
        outputs, inputs = self.weight.declaration.groups
        make = Builder(self.layout, self.weight.dtype, None)
        plain = Linear(make, inputs, outputs, bias=self.bias is not None)
        plain.weight = self.weight
        plain.bias = self.bias
        return plain

    def merged(self) -> Linear:
        """A plain layer that computes the same."""
        plain = self.base()
        plain.weight = with_value(self.weight, _merged_weight(self))
        return plain

    @jax.named_scope("lora")
    def _change(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        return matmul(self._times_a(x), self._scaled_b(), self.layout, dtype)

    def _times_a(self, x: jax.Array) -> jax.Array:
        """A x. As in peft, each projection drops other values of the input that they share."""
        if not self.dropout.is_on:
            return matmul(x, self.lora_A, self.layout, x.dtype)
        assert self.dropout.key is not None
        _, inputs = self.lora_A.declaration.groups
        true_shape = (*x.shape[:2], *(axis.size for axis in inputs))
        is_fused = self._fused_axis() is not None
        results = []
        for index, owner in enumerate(self._a_owners):
            key = named_key(self.dropout.key, owner)
            kept = dropout(x, self.dropout.rate, key, true_shape, self.dropout.rows)
            narrow = matmul(kept, self.lora_A, self.layout, x.dtype)
            results.append(narrow[:, :, index, None] if is_fused else narrow)
        return jnp.concatenate(results, axis=2)

    def _scaled_b(self) -> nnx.Param:
        """alpha / rank * B. If fused it is block-diagonal, so one product serves them all."""
        b = self.lora_B[...] * (self.alpha / self.rank)
        if fused := self._fused_axis():
            owner_of = dict(self.projections)
            owners = [owner_of.get(projection) for projection in fused.projections]
            uses_a = np.array([[owner == a for a in self._a_owners] for owner in owners])
            later_outputs = b.ndim - fused.dim - 2
            uses_a = uses_a.reshape(len(owners), *[1] * later_outputs, -1, 1)
            b = fused.spread(b)[..., None, :] * uses_a
        groups = (self.weight.declaration.groups[0], self.lora_A.declaration.groups[0])
        return replace(self.lora_B.declaration, groups=groups).holding(nnx.Param, b)

    def _whole_weight(self) -> jax.Array:
        """W + alpha / rank * B A, in float32."""
        a = self.lora_A[...].astype(jnp.float32)
        b = self._scaled_b()[...].astype(jnp.float32)
        summed_axes = len(self.lora_A.declaration.groups[0])
        change = jnp.tensordot(b, a, summed_axes, precision=precision_for(jnp.float32))
        return self.weight[...] + change

    @property
    def _a_owners(self) -> list[str]:
        """The projections that have an A of their own, in the order of `lora_A`."""
        return list(dict.fromkeys(owner for _, owner in self.projections))

    def _fused_axis(self) -> _FusedAxis | None:
        adapted = dict(self.projections)
        for dim, axis in enumerate(self.weight.declaration.groups[0]):
            if axis.parts:
                projections = [name for name, size in axis.parts for _ in range(size)]
                is_adapted = np.array([name in adapted for name in projections])
                return _FusedAxis(dim, projections, is_adapted)
        return None

    def _builder(self) -> Builder:
        stacks = self.weight.declaration.stacks
        return Builder(self.layout, np.dtype("float32"), None, stacks=stacks)


class DoraLinear(LoraLinear):
    """DoRA (Liu et al., 2024): LoRA sets each row's direction, and its length is learned apart."""

    def __init__(
        self, base: Linear, projections: Mapping[str, str], rank: int, alpha: float, dropout: float
    ) -> None:
        super().__init__(base, projections, rank, alpha, dropout)
        self.lora_magnitude_vector = self._builder().constant(1, self.lora_B.declaration.groups[0])

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        y = super().__call__(x, dtype)
        scale, shift = self._rescaling(y.shape[2:])
        return (y * scale + shift).astype(y.dtype)

    def partial(self, x: jax.Array) -> PartialSum:
        y = super().partial(x)
        scale, shift = self._rescaling(y.shape[2:])
        return y * scale + shift

    @property
    def factors(self) -> Factors:
        return Factors(self._whole_weight())

    def _whole_weight(self) -> jax.Array:
        scale = self._row_scales()
        direction = super()._whole_weight()
        return direction * jnp.expand_dims(scale, range(scale.ndim, direction.ndim))

    def _rescaling(self, outputs: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """For outputs of this shape, their scale, and what then puts the bias back as it was."""
        scale = self._row_scales()[tuple(map(slice, outputs))]  # FSDP may store more rows
        bias = 0 if self.bias is None else self.bias[...]
        return scale, (1 - scale) * bias

    def _row_scales(self) -> jax.Array:
        """Each row's learned length over its present one, which the paper treats as a constant."""
        direction = jax.lax.stop_gradient(super()._whole_weight())
        learned = self.lora_magnitude_vector[...]
        input_dims = tuple(range(learned.ndim, direction.ndim))
        present = jnp.sqrt(jnp.square(direction).sum(input_dims))
        is_changed = present > 0  # not so in padding
        if fused := self._fused_axis():
            learned = fused.spread(learned)
            is_changed &= fused.is_adapted.reshape(-1, *[1] * (learned.ndim - fused.dim - 1))
        return jnp.where(is_changed, learned / jnp.where(is_changed, present, 1), 1)


@jax.jit
def _merged_weight(layer: LoraLinear) -> jax.Array:
    return layer.layout.store(_merged_stack(layer), layer.weight.declaration.axes)


def _merged_stack(layer: LoraLinear) -> jax.Array:
    """The merged weight of each module that is stacked in `layer`."""
    stacks = layer.weight.declaration.stacks
    if not stacks:
        return layer._whole_weight().astype(layer.weight.dtype)

    def merge_one(sliced: LoraLinear) -> jax.Array:
        return _merged_stack(one_of(sliced))

    merge: Callable[[LoraLinear], jax.Array] = merge_one
    for axis in reversed(stacks[0].axes):  # a loop saves memory, but can't run over a split axis
        merge = partial(jax.lax.map, merge) if axis.name == "layer" else jax.vmap(merge)
    return merge(layer)
