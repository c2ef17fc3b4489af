"""SigLIP's vision transformer (Zhai et al., 2023): pre-norm blocks over a tile's patches."""

import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.convolution import Convolution
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.vision import Pixels
from jaxmodels.models.smolvlm.config import VisionConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class PatchEmbeddings(nnx.Module):
    """A projection of each patch, row by row, plus the vector of its place."""

    def __init__(self, make: Builder, config: VisionConfig) -> None:
        width, size = config.hidden_size, config.patch_size
        self.patch_embedding = Convolution(make, 3, width, size, size, margin=0, bias=True)
        places = Axis("position", config.patches_per_side**2)
        self.position_embedding = Embedding(make, places, Axis("embed", width))

    def __call__(self, pixels: Pixels) -> Hidden:
        grid = self.patch_embedding(jnp.moveaxis(pixels, 1, -1))
        patches = grid.reshape(len(grid), -1, grid.shape[-1])
        return patches + self.position_embedding(jnp.arange(patches.shape[1])[None])


class VisionBlock(nnx.Module):
    """Attention and then feed-forward, each added to the stream from its normalized copy."""

    def __init__(self, make: Builder, config: VisionConfig) -> None:
        width = config.hidden_size
        self.layer_norm1 = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.self_attn = Attention(
            make,
            width,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.head_dim,
            qkv_bias=True,
            output_bias=True,
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.layer_norm2 = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)

    def __call__(self, x: Hidden, context: Context, cache: None = None) -> tuple[Hidden, None]:
        attended, _ = self.self_attn(self.layer_norm1(x), context)
        x = x + attended
        return x + self.mlp(self.layer_norm2(x)), cache


class VisionTower(nnx.Module):
    """From tiles to a vector for each of their patches."""

    def __init__(self, make: Builder, config: VisionConfig) -> None:
        self.embeddings = PatchEmbeddings(make, config)
        blocks = (VisionBlock(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)
        embed = Axis("embed", config.hidden_size)
        self.post_layernorm = LayerNorm(make, embed, config.layer_norm_eps)

    def __call__(self, pixels: Pixels) -> Hidden:
        x = self.embeddings(pixels)
        context = Context.unpadded(*x.shape[:2], is_causal=False)
        return self.post_layernorm(self.layers(x, context).hidden_states[-1])
