"""Qwen3-VL's vision tower: SigLIP's blocks, with learned and rotary positions for any grid."""

from itertools import product

import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.patch_tower import PatchProjection, axial_rotation
from jaxmodels.modeling.patches import Features, PatchRows
from jaxmodels.modeling.siglip import SiglipBlock
from jaxmodels.models.qwen3_vl.config import QwenVisionConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

# From our paths to those in files. Only the tower's q, k and v are one tensor there.
RENAMES = {
    r"^(visual\.blocks\.\d+)\.layer_norm": r"\1.norm",
    r"^(visual\..*)\.self_attn\.([qkv])_proj\.": r"\1.attn.\2_part.",
    r"^(visual\..*)\.self_attn\.o_proj\.": r"\1.attn.proj.",
    r"^(visual\..*)\.up_proj\.": r"\1.linear_fc1.",
    r"^(visual\..*)\.down_proj\.": r"\1.linear_fc2.",
    r"^visual\.patch_embed\.": "visual.patch_embed.proj.",
    r"^visual\.": "model.visual.",
}
FUSED = {"qkv": ("q_part", "k_part", "v_part")}


class PatchMerger(nnx.Module):
    """Joins a token's patches, and maps them to the language model's width."""

    def __init__(self, make: Builder, config: QwenVisionConfig, *, norm_is_joined: bool) -> None:
        self.joined_width = config.hidden_size * config.spatial_merge_size**2
        self.norm_width = self.joined_width if norm_is_joined else config.hidden_size
        joined, mlp = Axis("channel", self.joined_width), Axis("mlp", self.joined_width)
        self.norm = LayerNorm(make, Axis("channel", self.norm_width), config.layer_norm_eps)
        self.linear_fc1 = Linear(make, [joined], [mlp], bias=True)
        self.linear_fc2 = Linear(make, [mlp], [Axis("embed", config.out_hidden_size)], bias=True)

    def __call__(self, patches: Hidden) -> Hidden:
        rows = len(patches)
        normed = self.norm(patches.reshape(rows, -1, self.norm_width))
        tokens = normed.reshape(rows, -1, self.joined_width)
        return self.linear_fc2(activate("gelu", self.linear_fc1(tokens)))


class QwenVisionTower(nnx.Module):
    """From patches to each token's embedding, and its features from blocks along the way."""

    def __init__(self, make: Builder, config: QwenVisionConfig) -> None:
        self.config = config
        encoder, projector = (
            make.with_role(Role.IMAGE_ENCODER),
            make.with_role(Role.IMAGE_PROJECTOR),
        )
        width, side = config.hidden_size, config.patch_size
        kernel = 3, config.temporal_patch_size, side, side
        self.patch_embed = PatchProjection(encoder, kernel, width, bias=True)
        places = Axis("position", config.num_position_embeddings)
        self.pos_embed = Embedding(encoder, places, Axis("embed", width))
        blocks = (SiglipBlock(encoder, config) for _ in range(config.num_hidden_layers))
        self.blocks = BlockList(blocks, make.layout)
        self.merger = PatchMerger(projector, config, norm_is_joined=False)
        self.deepstack_merger_list = nnx.List(
            PatchMerger(projector, config, norm_is_joined=True)
            for _ in config.deepstack_visual_indexes
        )

    def __call__(self, patches: PatchRows) -> Features:
        x = self.patch_embed(patches.values)
        x = x + self._learned_positions(patches).astype(x.dtype)
        frequencies = self.config.frequencies[::2]
        rotation = axial_rotation(patches.coordinates, frequencies, frequencies)
        _, *outputs = self.blocks(x, patches.context(rotation)).hidden_states

        taps = zip(self.deepstack_merger_list, self.config.deepstack_visual_indexes, strict=True)
        deep_features = [merger(outputs[block]) for merger, block in taps]
        return jnp.stack([self.merger(outputs[-1]), *deep_features], axis=2)

    def _learned_positions(self, patches: PatchRows) -> Hidden:
        """Bilinear between the four nearest embeddings, with the grid's corners on the image's."""
        side = self.config.patches_per_side
        on_grid = patches.coordinates * (side - 1) / jnp.maximum(patches.grid_sizes - 1, 1)
        below = jnp.floor(on_grid).astype(jnp.int32)
        terms = []
        for step in product((0, 1), repeat=2):
            corner = below + jnp.array(step)
            weight = (1 - jnp.abs(on_grid - corner)).prod(axis=-1, keepdims=True)
            row, column = jnp.unstack(jnp.minimum(corner, side - 1), axis=-1)
            terms.append(weight * self.pos_embed(row * side + column))
        return sum(terms[1:], start=terms[0])
