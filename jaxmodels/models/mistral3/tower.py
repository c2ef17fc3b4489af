"""Pixtral's vision tower (Agrawal et al., 2024), and the projector that follows it."""

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.patch_tower import PatchProjection, axial_rotation
from jaxmodels.modeling.patches import PatchRows
from jaxmodels.models.mistral3.config import Mistral3Config, PixtralVisionConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


def _norm(make: Builder, config: PixtralVisionConfig) -> RMSNorm:
    return RMSNorm(make, Axis("embed", config.hidden_size), 1e-5)


class PixtralBlock(nnx.Module):
    """Attention and then a gated feed-forward. Each reads the normalized stream, and adds to it."""

    def __init__(self, make: Builder, config: PixtralVisionConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        self.attention_norm = _norm(make, config)
        self.attention = Attention(
            make,
            width,
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=config.head_dim,
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.ffn_norm = _norm(make, config)
        self.feed_forward = GatedFeedForward(
            make, width, config.intermediate_size, activation=config.hidden_act, bias=False
        )

    def __call__(self, x: Hidden, context: Context, cache: None = None) -> tuple[Hidden, None]:
        attended, _ = self.attention(self.attention_norm(x), context)
        x = x + attended
        return x + self.feed_forward(self.ffn_norm(x)), cache


class PixtralTower(nnx.Module):
    """From patches to each block's input, and then the last one's output."""

    def __init__(self, make: Builder, config: PixtralVisionConfig) -> None:
        self.config = config
        kernel = 3, config.patch_size, config.patch_size
        self.patch_conv = PatchProjection(make, kernel, config.hidden_size, bias=False)
        self.ln_pre = _norm(make, config)
        blocks = (PixtralBlock(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)

    def __call__(self, patches: PatchRows) -> list[Hidden]:
        x = self.ln_pre(self.patch_conv(patches.values))
        frequencies = self.config.frequencies  # rows and columns take turns at them
        rotation = axial_rotation(patches.coordinates, frequencies[::2], frequencies[1::2])
        return self.layers(x, patches.context(rotation)).hidden_states


class Projector(nnx.Module):
    """Merges a token's patches into one vector, and maps that to the language model's width."""

    def __init__(self, make: Builder, config: Mistral3Config) -> None:
        self.patches_in_a_token = config.spatial_merge_size**2
        self.activation = config.projector_hidden_act
        patch = Axis("channel", config.vision_config.hidden_size)
        joined = Axis("channel", patch.size * self.patches_in_a_token)
        mlp, embed = Axis("mlp", config.hidden_size), Axis("embed", config.hidden_size)
        self.norm = RMSNorm(make, patch, config.text_config.rms_norm_eps)
        self.merging_layer = Linear(make, [joined], [patch], bias=False)
        self.linear_1 = Linear(make, [patch], [mlp], bias=config.multimodal_projector_bias)
        self.linear_2 = Linear(make, [mlp], [embed], bias=config.multimodal_projector_bias)

    def __call__(self, patches: Hidden) -> Hidden:
        rows, _, width = patches.shape
        by_token = self.norm(patches).reshape(rows, -1, self.patches_in_a_token, width)
        by_channel = by_token.swapaxes(2, 3).reshape(*by_token.shape[:2], -1)
        merged = self.merging_layer(by_channel)
        return self.linear_2(activate(self.activation, self.linear_1(merged)))
