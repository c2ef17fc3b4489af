"""A mixture of experts (Shazeer et al., 2017): each token takes a few of many feed-forwards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.derivatives import only_when_evaluated
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.experts import (
    Tiling,
    batched_experts,
    gathered_experts,
    grouped_experts,
    ragged_experts,
    tiled_experts,
)
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout, draws
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import Shards, gathering_again
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder, Stack, copied, find_nodes, map_nodes, with_value
from jaxmodels.sharding.stacking import one_of
from jaxmodels.sharding.tokens import sequence_name, sum_into_stream

RouterLogits = Float[Array, "batch seq experts"]
NO_DROPOUT_IN_EXPERTS = "LoRA on experts can't train with dropout, here as in peft. Set it to 0."


class MixtureOfExperts(nnx.Module):
    """Called with `x` and a block's `context`, it returns the result and the router's logits.

    A block hands those logits on as a third value, after its cache.

    Args:
        make: The builder that `declare` was given.
        width: The model's hidden size.
        inner_width: Of each expert, which is a gated feed-forward.
        num_experts: How many there are.
        top_k: How many each token goes through.
        normalize: Whether the chosen experts' probabilities are scaled to add up to one.
        activation: Its name in transformers.
        jitter: In training, each input is multiplied by a random factor within this much of one.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        inner_width: int,
        *,
        num_experts: int,
        top_k: int,
        normalize: bool,
        activation: str,
        jitter: float = 0.0,
    ) -> None:
        embed, scores = Axis("embed", width), Axis("router", num_experts)
        self.gate = Linear(make.auxiliary(), [embed], [scores], bias=False)
        self.experts = Experts(make, width, inner_width, num_experts, activation)
        self.top_k, self.normalize = top_k, normalize
        self.jitter = Jitter(jitter)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        x = self.jitter(x)
        logits = self.gate(x, jnp.float32)
        gates, chosen = _top_k(jax.nn.softmax(logits), self.top_k)
        if self.normalize:
            gates /= gates.sum(axis=-1, keepdims=True)
        chosen = jnp.where(context.tokens.token_mask[..., None], chosen, -1)  # none for padding
        return self.experts(x, gates, chosen), logits


class Jitter(Dropout):
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.is_on:
            return x
        noise = partial(jax.random.uniform, minval=1 - self.rate, maxval=1 + self.rate)
        return x * draws(noise, self.key, x.shape, self.rows).astype(x.dtype)


class Experts(nnx.Module):
    """`each` holds them all, along a leading axis that `ep` splits.

    The devices of `ep` have different rows. They gather one another's, each applies its own
    experts, and a reduce-scatter returns the sums.
    """

    def __init__(self, make: Builder, width: int, inner: int, count: int, activation: str) -> None:
        stacked = replace(make, stacks=(Stack.along("expert", range(count)),))
        self.each = GatedFeedForward(stacked, width, inner, activation=activation, bias=False)
        self.count, self.layout = count, make.layout

    @jax.named_scope("experts")
    def __call__(self, x: Hidden, gates: jax.Array, chosen: jax.Array) -> Hidden:
        layout, ep = self.layout, self.layout.mesh_axes("expert")
        _require_divisible_work(self.each, layout)
        params = find_nodes(self.each, nnx.Param)
        stored = {path: _Stored(param, layout) for path, param in params.items()}
        without_keys = map_nodes(lambda _, each: type(each)(each.rate), self.each, Dropout)

        def on_device(routed: tuple, *arrays: jax.Array) -> jax.Array:
            rest = iter(arrays)
            own = {path: each.gather(rest, x.dtype) for path, each in stored.items()}
            weights = map_nodes(lambda path, p: with_value(p, own[path]), without_keys, nnx.Param)
            rows, gates, chosen = routed
            if ep:  # the choices travel with their gates, as floats
                choices = jnp.stack([gates, chosen.astype(gates.dtype)], axis=-1)
                rows, choices = jax.lax.all_gather((rows, choices), ep, tiled=True)
                first = jax.lax.axis_index(ep) * layout.share(Axis("expert", self.count))
                gates, chosen = choices[..., 0], choices[..., 1].astype(chosen.dtype) - first
            flat = (jax.lax.collapse(each, 0, 2) for each in (rows, gates, chosen))
            y = _through_experts(layout, self.count, weights, *flat).reshape(rows.shape)
            return (jax.lax.psum_scatter(y, ep, tiled=True) if ep else y)[None]

        tokens = "batch", sequence_name(layout, x.shape[1])
        given = [tokens, *(names for each in stored.values() for names in each.names)]
        apply = layout.on_each_device(on_device, given, ("mlp", *tokens))
        if ep or layout.fsdp_axes or layout.shards("residual") > layout.shards("sequence"):
            apply = gathering_again(apply)
        sums = apply((x, gates, chosen), *(a for each in stored.values() for a in each.arrays))
        return sum_into_stream(layout, sums, layout.mesh_axes("mlp"))


def require_runnable_experts(model: nnx.Module) -> None:
    """Refuse now, for an abstract model too, a mesh that its first call would refuse."""
    for experts in find_nodes(model, Experts).values():
        _require_whole_groups(experts.each, experts.layout)


def load_balancing_loss(
    router_logits: Sequence[RouterLogits], top_k: int, attention_mask: ArrayLike | None = None
) -> jax.Array:
    """The Switch Transformer's loss (Fedus et al., 2021), over all layers, as in transformers.

    It is `top_k` when the load is even, and grows as tokens crowd onto a few experts.

    Args:
        router_logits: From a call with `output_router_logits=True`.
        top_k: The config's `num_experts_per_tok`.
        attention_mask: (batch, seq) with 0 for padding, which doesn't count.
    """
    is_list = isinstance(router_logits, tuple | list) and len(router_logits) > 0
    if not (is_list and all(getattr(each, "ndim", 0) == 3 for each in router_logits)):
        raise JaxModelsError(
            "Pass the router_logits of a call with output_router_logits=True: an array of "
            "(batch, seq, experts) for each layer."
        )
    probabilities = jax.nn.softmax(jnp.stack(router_logits))
    experts, shape = probabilities.shape[-1], probabilities.shape[1:3]
    require_int("top_k", top_k, 1, limit=experts)
    is_token = jnp.ones(shape, bool) if attention_mask is None else jnp.asarray(attention_mask) != 0
    if is_token.shape != shape:
        raise JaxModelsError(f"attention_mask must have the shape {shape}, not {is_token.shape}.")
    is_chosen = (_top_k(probabilities, top_k)[1][..., None] == jnp.arange(experts)).any(axis=-2)
    share, preference = (
        x.sum(axis=(0, 1, 2), where=is_token[..., None]) / (len(x) * jnp.maximum(is_token.sum(), 1))
        for x in (is_chosen, probabilities)
    )
    return experts * (share * preference).sum()


def _top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """By `k` passes. For `lax.top_k`, XLA's partitioner would gather every device's rows."""
    values, indices = [], []
    for _ in range(k):
        indices.append(x.argmax(axis=-1))
        is_best = indices[-1][..., None] == jnp.arange(x.shape[-1])
        values.append(x.sum(axis=-1, where=is_best))
        x = jnp.where(is_best, -1, x)
    return jnp.stack(values, axis=-1), jnp.stack(indices, axis=-1)


class _Stored:
    """A parameter of the experts as it goes into `on_each_device`, and its value there."""

    def __init__(self, param: nnx.Param, layout: Layout) -> None:
        self.value = param.get_value()
        if isinstance(self.value, Quantized):
            self.arrays = self.value.arrays
            self.names = [("expert", *names) for names in self.value.array_axes]
            self.outputs = tuple(map(layout.share, param.declaration.groups[0]))
        else:
            self.shards = Shards.of(param, layout)
            self.arrays, self.names = [self.shards.array], [self.shards.names]

    def gather(self, arrays: Iterator[jax.Array], dtype: Any) -> Any:
        """From the next of `arrays`, before the loop over tiles, whose length differs by device."""
        if isinstance(self.value, Quantized):
            whole = self.value.holding(islice(arrays, len(self.arrays))).gathered()
            return whole.replace(fsdp_axes=(), outputs=self.outputs)
        shard = next(arrays)
        return self.shards.gather(shard.astype(dtype) if self.shards.is_split else shard)


def _through_experts(
    layout: Layout, count: int, weights: Any, rows: jax.Array, gates: jax.Array, chosen: jax.Array
) -> jax.Array:
    platform = platform_of(layout)
    layers = find_nodes(weights, Linear).values()
    values = [each.weight.get_value() for each in layers]
    schemes = [value.scheme for value in values if isinstance(value, Quantized)]
    is_bare = all(type(each) is Linear for each in layers)
    is_plain = is_bare and not schemes
    size = platform.expert_tile(len(rows), chosen.size / count)
    tiling = Tiling(size, platform.loop, layout.shards("expert"))
    tiled = partial(tiled_experts, tiling, partial(_one_expert, layout.local))
    kernel = platform.experts_kernel(len(rows), values)
    if kernel and is_bare and not any(scheme.activations for scheme in schemes):
        grouped = partial(grouped_experts, kernel, _all_experts)
        return only_when_evaluated(grouped, tiled, weights, rows, gates, chosen)
    if platform.has_grouped_matmul and is_plain:
        # Or the backward pass would keep `top_k` copies of every row, in each layer.
        return jax.checkpoint(partial(ragged_experts, _all_experts))(weights, rows, gates, chosen)
    if is_plain and chosen.size <= layout.share(Axis("expert", count)):
        form = platform.gathered_matmul
        return gathered_experts(form, _all_experts, weights, rows, gates, chosen)
    if is_plain and platform.batches_experts and len(rows) <= platform.smallest_expert_tile:
        return batched_experts(_all_experts, weights, rows, gates, chosen)
    return tiled(weights, rows, gates, chosen)


def _one_expert(local: Layout, weights: GatedFeedForward, rows: jax.Array) -> jax.Array:
    def on_this_device(_: str, layer: Linear) -> Linear:
        layer = copied(layer)
        layer.layout = local
        return layer

    return map_nodes(on_this_device, one_of(weights), Linear)(rows[None])[0]


def _all_experts(product: Callable, weights: GatedFeedForward, rows: jax.Array) -> jax.Array:
    first, second = (each.weight.get_value() for each in (weights.gate_up_proj, weights.down_proj))
    gate_up = product(
        rows, first if isinstance(first, Quantized) else jax.lax.collapse(first, 1, 3)
    )
    gate, up = jnp.unstack(gate_up.reshape(len(rows), -1, 2), axis=2)
    return product(activate(weights.activation, gate) * up, second)


def _require_divisible_work(each: GatedFeedForward, layout: Layout) -> None:
    """An expert runs on one device's share alone, so it can't do what needs the other shares."""
    if any(dropout.is_on for dropout in find_nodes(each, Dropout).values()):
        raise JaxModelsError(NO_DROPOUT_IN_EXPERTS)
    _require_whole_groups(each, layout)


def _require_whole_groups(each: GatedFeedForward, layout: Layout) -> None:
    down = each.down_proj.weight.get_value()
    rule = down.scheme.activations if isinstance(down, Quantized) else None
    is_cut = rule and not rule.static and layout.shards("mlp") > 1
    if rule and is_cut and (not rule.group_size or down.shares.size % rule.group_size):
        raise JaxModelsError(
            "These experts round their inputs in groups that tp would cut. Spread them with ep in "
            "place of tp."
        )
