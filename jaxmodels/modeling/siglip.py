"""SigLIP's vision transformer (Zhai et al., 2023): pre-norm blocks over a tile's patches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.convolution import Convolution
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.field_types import NonNegative, Size
from jaxmodels.modeling.image_config import TowerConfig
from jaxmodels.modeling.vision import Pixels
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(TowerConfig):
    """SigLIP's sizes, with transformers' defaults."""

    model_type: str = "siglip_vision_model"
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: NonNegative = 1e-6
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16

    @property
    def patches_per_side(self) -> int:
        """Pixels past the last whole patch aren't seen."""
        return self.image_size // self.patch_size

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.patch_size > self.image_size:
            yield (
                "patch_size must be a whole number from 1 to image_size, "
                f"and they are {self.patch_size} and {self.image_size}"
            )


def siglip_renames(attribute: str) -> dict[str, str]:
    """The `CheckpointNames.renames` within a tower that a model has as this `attribute`."""
    return {
        rf"^({attribute}\..*)\.o_proj\.": r"\1.out_proj.",
        rf"^({attribute}\..*)\.up_proj\.": r"\1.fc1.",
        rf"^({attribute}\..*)\.down_proj\.": r"\1.fc2.",
        rf"^{attribute}\.layers\.": f"{attribute}.encoder.layers.",
    }


class PatchEmbeddings(nnx.Module):
    """A projection of each patch, row by row, plus the vector of its place."""

    def __init__(self, make: Builder, config: SiglipConfig) -> None:
        width, size = config.hidden_size, config.patch_size
        self.patch_embedding = Convolution(make, 3, width, size, size, margin=0, bias=True)
        places = Axis("position", config.patches_per_side**2)
        self.position_embedding = Embedding(make, places, Axis("embed", width))

    def __call__(self, pixels: Pixels) -> Hidden:
        grid = self.patch_embedding(jnp.moveaxis(pixels, 1, -1))
        patches = grid.reshape(len(grid), -1, grid.shape[-1])
        return patches + self.position_embedding(jnp.arange(patches.shape[1])[None])


class SiglipBlock(nnx.Module):
    """Attention and then feed-forward, each added to the stream from its normalized copy."""

    def __init__(self, make: Builder, config: SiglipConfig) -> None:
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


class SiglipTower(nnx.Module):
    """From tiles to a vector for each of their patches."""

    def __init__(self, make: Builder, config: SiglipConfig) -> None:
        self.embeddings = PatchEmbeddings(make, config)
        blocks = (SiglipBlock(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)
        embed = Axis("embed", config.hidden_size)
        self.post_layernorm = LayerNorm(make, embed, config.layer_norm_eps)

    def __call__(self, pixels: Pixels) -> Hidden:
        x = self.embeddings(pixels)
        context = Context.unpadded(*x.shape[:2], is_causal=False)
        return self.post_layernorm(self.layers(x, context).hidden_states[-1])
