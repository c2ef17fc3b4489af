"""Gemma 4's vision transformer, which reads an image in its own proportions.

Its blocks are those of the language model: each sublayer between two norms, and norms on queries,
keys and values. A patch's column and row enter twice, as learned vectors and as a rotation.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxmodels.kernels.attention import Heads
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm, rms_normalize
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.patch_tower import axial_rotation
from jaxmodels.modeling.patches import PatchRows
from jaxmodels.models.gemma2 import GemmaBlock
from jaxmodels.models.gemma4.vision_config import Gemma4VisionConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class HeadNorm(RMSNorm):
    """The norm of queries or keys, which also puts their channels in the order of a `Rotation`.

    In files, each half of a head has its own pairs: the first turns with the patch's column, and
    the second with its row. Queries and keys are reordered alike, so no score changes.
    """

    def __call__(self, x: jax.Array) -> jax.Array:
        quarters = super().__call__(x).reshape(*x.shape[:-1], 2, 2, -1)
        return quarters.swapaxes(-3, -2).reshape(x.shape)


class ClippedLinear(nnx.Module):
    """A projection, with the bounds that quantization-aware training found for it, if any."""

    def __init__(self, make: Builder, linear: Linear, *, is_clipped: bool) -> None:
        self.linear = linear
        self.is_clipped = is_clipped
        if is_clipped:
            self.input_min, self.input_max = make.statistic(-math.inf), make.statistic(math.inf)
            self.output_min, self.output_max = make.statistic(-math.inf), make.statistic(math.inf)

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.is_clipped:
            return self.linear(x)
        y = self.linear(_clip(x, self.input_min[...], self.input_max[...]))
        return _clip(y, self.output_min[...], self.output_max[...])


def _clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    low, high = jax.lax.stop_gradient((low.astype(x.dtype), high.astype(x.dtype)))
    return x.clip(low, high)


class VisionAttention(Attention):
    """Its projections can't be fused, since each has its own bounds."""

    def __init__(self, make: Builder, config: Gemma4VisionConfig) -> None:
        self.is_clipped = config.use_clipped_linears
        self.eps = config.rms_norm_eps
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            scale=1.0,
            dropout=config.dropout_rate("attention_dropout"),
        )
        channels = Axis("head_dim", config.head_dim)
        self.q_norm = HeadNorm(make, channels, self.eps)
        self.k_norm = HeadNorm(make, channels, self.eps)
        self.o_proj = ClippedLinear(make, self.o_proj, is_clipped=self.is_clipped)  # type: ignore[assignment]

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        for name, heads in {"q_proj": [self.heads], "k_proj": [], "v_proj": []}.items():
            outputs = [self.kv_heads, *heads, Axis("head_dim", self.head_dim)]
            linear = Linear(make, [embed], outputs, bias=bias)
            setattr(self, name, ClippedLinear(make, linear, is_clipped=self.is_clipped))

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        values = rms_normalize(self.v_proj(x), self.eps)
        return self.q_proj(x), self.k_proj(x)[:, :, :, None], values[:, :, :, None]


class VisionFeedForward(nnx.Module):
    """down(activation(gate(x)) * up(x))."""

    def __init__(self, make: Builder, config: Gemma4VisionConfig) -> None:
        embed, mlp = Axis("embed", config.hidden_size), Axis("mlp", config.intermediate_size)

        def projection(inputs: Axis, outputs: Axis) -> ClippedLinear:
            linear = Linear(make, [inputs], [outputs], bias=False)
            return ClippedLinear(make, linear, is_clipped=config.use_clipped_linears)

        self.gate_proj = projection(embed, mlp)
        self.up_proj = projection(embed, mlp)
        self.down_proj = projection(mlp, embed)
        self.activation = config.hidden_act

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(activate(self.activation, self.gate_proj(x)) * self.up_proj(x))


class VisionBlock(GemmaBlock):
    """The block of Gemma 2, from this tower's parts. These norms store their weights whole."""

    def __init__(self, make: Builder, config: Gemma4VisionConfig) -> None:
        norm = partial(RMSNorm, make, Axis("embed", config.hidden_size), config.rms_norm_eps)
        self.input_layernorm = norm()
        self.self_attn = VisionAttention(make, config)
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        self.mlp = VisionFeedForward(make, config)  # type: ignore[assignment]
        self.post_feedforward_layernorm = norm()


class PatchEmbedder(nnx.Module):
    """A projection of each patch, plus a vector for its column and one for its row."""

    def __init__(self, make: Builder, config: Gemma4VisionConfig) -> None:
        values, embed = Axis("channel", 3 * config.patch_size**2), Axis("embed", config.hidden_size)
        self.input_proj = Linear(make, [values], [embed], bias=False)
        places = Axis("position", config.position_embedding_size)
        self.position_embedding_table = nnx.List(Embedding(make, places, embed) for _ in "xy")

    def __call__(self, values: Hidden, coordinates: Int[Array, "batch patches 2"]) -> Hidden:
        of_column, of_row = self.position_embedding_table
        rows, columns = jnp.unstack(coordinates, axis=-1)
        return self.input_proj(values) + (of_column(columns) + of_row(rows))


class VisionTower(nnx.Module):
    """From patches to a vector for each token."""

    def __init__(self, make: Builder, config: Gemma4VisionConfig) -> None:
        embed = Axis("embed", config.hidden_size)
        self.patch_embedder = PatchEmbedder(make, config)
        blocks = (VisionBlock(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)
        if config.standardize:
            self.std_bias, self.std_scale = make.statistic(0, [embed]), make.statistic(1, [embed])
        self.config = config

    def __call__(self, patches: PatchRows) -> Hidden:
        config = self.config
        x = self.patch_embedder(patches.values, patches.coordinates)
        frequencies = config.frequencies[::2]
        # Here the column has the first pairs, and the row the others.
        rotation = axial_rotation(patches.coordinates[..., ::-1], frequencies, frequencies)
        x = self.layers(x, patches.context(rotation)).hidden_states[-1]

        squares = x.reshape(len(x), -1, config.pooling_kernel_size**2, x.shape[-1])
        # In float32, since this passes the range of float16 until it is standardized.
        tokens = squares.mean(axis=2, dtype=jnp.float32) * math.sqrt(config.hidden_size)
        if config.standardize:
            bias, scale = jax.lax.stop_gradient((self.std_bias[...], self.std_scale[...]))
            tokens = (tokens - bias) * scale
        return tokens
