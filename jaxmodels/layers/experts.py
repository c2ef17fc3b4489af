"""A mixture of experts (Shazeer et al., 2017): each token takes a few of many feed-forwards.

A family writes its router and its expert, and `Experts` does the rest:

    logits = self.router(x, jnp.float32)
    top_logits, chosen = top_experts(logits, self.experts.top_k)
    return self.experts(x, jax.nn.softmax(top_logits), chosen, context), logits

`MixtureOfExperts` is the commonest such layer, ready made.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.matmul import PartialSums
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout, draws
from jaxmodels.layers.expert_dispatch import RoutedTokens, dispatch
from jaxmodels.layers.feed_forward import AnyFeedForward, FeedForward, GatedFeedForward, Hidden
from jaxmodels.layers.intermediates import ChosenExperts
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Stack, find_nodes
from jaxmodels.sharding.tokens import sum_into_stream

RouterLogits = Float[Array, "batch seq experts"]
TokenGates = Float[Array, "batch seq top_k"]
TokenChoices = Int[Array, "batch seq top_k"]
NO_DROPOUT_IN_EXPERTS = "Experts can't train with dropout, nor can their LoRA in peft. Set it to 0."


class Experts(nnx.Module):
    """Many feed-forwards, of which each token goes through those that your router chose.

    `each` holds them all, along a leading axis that `ep` splits. In files they are numbered.

    Args:
        make: The builder that `declare` was given.
        expert: Makes one expert from a builder: a `jm.FeedForward`, a `jm.GatedFeedForward`, or a
            subclass of either that overrides `inner`.
        num_experts: How many there are.
        top_k: How many each token goes through.
        gate_inputs: Whether a gate multiplies its expert's input, and not its result.
    """

    def __init__(
        self,
        make: Builder,
        expert: Callable[[Builder], AnyFeedForward],
        *,
        num_experts: int,
        top_k: int,
        gate_inputs: bool = False,
    ) -> None:
        require_int("top_k", top_k, 1, limit=num_experts)
        self.each = expert(replace(make, stacks=(Stack.along("expert", range(num_experts)),)))
        self.count = num_experts
        self.top_k = top_k
        self.gate_inputs = gate_inputs
        self.layout = make.layout
        if type(self.each).__call__ not in (FeedForward.__call__, GatedFeedForward.__call__):
            raise JaxModelsError(
                f"A {type(self.each).__name__} can't be an expert: the devices of tp add up their "
                "results, so it must end in down_proj. Subclass jm.FeedForward or "
                "jm.GatedFeedForward, and override inner in place of __call__."
            )

    @property
    def inner_axis(self) -> Axis:
        """The inner channels of one expert."""
        return self.each.down_proj.weight.declaration.axes[-1]

    @jax.named_scope("experts")
    def __call__(
        self, x: Hidden, gates: TokenGates, chosen: TokenChoices, context: Context
    ) -> Hidden:
        """For each token, the sum of its chosen experts' results times their gates.

        Args:
            x: The experts' input.
            gates: (batch, seq, top_k), with a factor for each choice.
            chosen: (batch, seq, top_k), with the numbers of each token's experts, all different.
            context: The block's. Padding goes through no expert.
        """
        sums = self._partial_sums(x, gates, chosen, context)
        return sum_into_stream(self.layout, sums, self.layout.mesh_axes("mlp"))

    @jax.named_scope("experts")
    def partial(
        self, x: Hidden, gates: TokenGates, chosen: TokenChoices, context: Context
    ) -> PartialSum:
        """The result before its all-reduce. Add a shared expert's, and then take `total()`."""
        sums = self._partial_sums(x, gates, chosen, context)
        return PartialSum({self.layout.mesh_axes("mlp"): sums}, 0, self.layout, x.dtype)

    def _partial_sums(
        self, x: Hidden, gates: TokenGates, chosen: TokenChoices, context: Context
    ) -> PartialSums:
        shape = (*x.shape[:2], self.top_k)
        if gates.shape != shape or chosen.shape != shape:
            raise JaxModelsError(
                f"gates and chosen must have the shape {shape}, which is (batch, seq, top_k), not "
                f"{gates.shape} and {chosen.shape}. jm.top_experts gives both."
            )
        if any(dropout.is_on for dropout in find_nodes(self.each, Dropout).values()):
            raise JaxModelsError(NO_DROPOUT_IN_EXPERTS)
        _require_whole_groups(self)
        if context.output_router_logits:  # the stack collects these
            self.chosen = ChosenExperts(chosen)
        chosen = jnp.where(context.tokens.token_mask[..., None], chosen, -1)
        tokens = RoutedTokens(x, gates.astype(jnp.float32), chosen)
        return dispatch(self.layout, self.each, self.count, tokens, gate_inputs=self.gate_inputs)


def top_experts(scores: Float[Array, "*tokens experts"], k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` highest scores of each token, from the highest down, and their experts' numbers.

    Use it in place of `jax.lax.top_k`, for which XLA would gather the tokens of every device.
    """
    values = []
    numbers = []
    for _ in range(k):
        best = scores.argmax(axis=-1)
        is_best = best[..., None] == jnp.arange(scores.shape[-1])
        values.append(scores.sum(axis=-1, where=is_best))
        numbers.append(best)
        scores = jnp.where(is_best, -jnp.inf, scores)
    return jnp.stack(values, axis=-1), jnp.stack(numbers, axis=-1)


class MixtureOfExperts(nnx.Module):
    """A softmax router and gated experts. It returns the result and the router's logits.

    It is called with `x` and a block's `context`. The block hands the logits on as a third value,
    after its cache. For another router or expert, use `jm.Experts`.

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
        def expert(make: Builder) -> GatedFeedForward:
            return GatedFeedForward(make, width, inner_width, activation=activation, bias=False)

        self.gate = router_layer(make, width, num_experts, bias=False)
        self.experts = Experts(make, expert, num_experts=num_experts, top_k=top_k)
        self.top_k = top_k
        self.normalize = normalize
        self.jitter = Jitter(jitter)

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, RouterLogits]:
        x = self.jitter(x)
        gates, chosen, logits = self._route(x)
        return self.experts(x, gates, chosen, context), logits

    @jax.named_scope("feed_forward")
    def partial(self, x: Hidden, context: Context) -> tuple[PartialSum, RouterLogits]:
        """The result before its all-reduce. Add a shared expert's, and then take `total()`."""
        x = self.jitter(x)
        gates, chosen, logits = self._route(x)
        return self.experts.partial(x, gates, chosen, context), logits

    def _route(self, x: Hidden) -> tuple[TokenGates, TokenChoices, RouterLogits]:
        logits = self.gate(x, jnp.float32)
        gates, chosen = top_experts(jax.nn.softmax(logits), self.top_k)
        if self.normalize:
            gates /= gates.sum(axis=-1, keepdims=True)
        return gates, chosen, logits


def router_layer(make: Builder, width: int, num_experts: int, *, bias: bool) -> Linear:
    """A score for each expert. No mesh pads it, and quantizing and LoRA's defaults pass over it."""
    embed = Axis("embed", width)
    return Linear(make.auxiliary(), [embed], [Axis("router", num_experts)], bias=bias)


class Jitter(Dropout):
    """In training, multiplies each input by a random factor within `rate` of one."""

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.key is None or not self.rate:
            return x
        noise = partial(jax.random.uniform, minval=1 - self.rate, maxval=1 + self.rate)
        return x * draws(noise, self.key, x.shape, self.rows).astype(x.dtype)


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
    if not (is_list and all(getattr(logits, "ndim", 0) == 3 for logits in router_logits)):
        raise JaxModelsError(
            "Pass the router_logits of a call with output_router_logits=True: an array of "
            "(batch, seq, experts) for each layer."
        )
    probabilities = jax.nn.softmax(jnp.stack(router_logits))
    num_layers, batch, seq, num_experts = probabilities.shape
    require_int("top_k", top_k, 1, limit=num_experts)
    is_token = _token_mask(attention_mask, (batch, seq))

    def mean_over_tokens(x: Float[Array, "layers batch seq experts"]) -> jax.Array:
        total = x.sum(axis=(0, 1, 2), where=is_token[..., None])
        return total / (num_layers * jnp.maximum(is_token.sum(), 1))

    _, chosen = top_experts(probabilities, top_k)
    is_chosen = (chosen[..., None] == jnp.arange(num_experts)).any(axis=-2)
    return num_experts * (mean_over_tokens(is_chosen) * mean_over_tokens(probabilities)).sum()


def _token_mask(mask: ArrayLike | None, shape: tuple[int, int]) -> Bool[Array, "batch seq"]:
    if mask is None:
        return jnp.ones(shape, bool)
    is_token = jnp.asarray(mask) != 0
    if is_token.shape != shape:
        raise JaxModelsError(f"attention_mask must have the shape {shape}, not {is_token.shape}.")
    return is_token


def require_runnable_experts(model: nnx.Module) -> None:
    """Refuse now, for an abstract model too, a mesh that its first call would refuse."""
    for experts in find_nodes(model, Experts).values():
        _require_whole_groups(experts)


def _require_whole_groups(experts: Experts) -> None:
    """A device sees only its own inner channels, so it can't find the scale of a wider group."""
    down = experts.each.down_proj.weight.get_value()
    if not isinstance(down, Quantized) or experts.layout.shards("mlp") == 1:
        return
    rounding = down.scheme.activations
    if rounding is None or rounding.static:
        return
    if not rounding.group_size or down.shards.size % rounding.group_size:
        raise JaxModelsError(
            "These experts round their inputs in groups that tp would cut. Spread them with ep in "
            "place of tp."
        )
