"""MAGMA (Eichenberg et al., 2022): an image becomes a row of tokens that GPT-J reads like words."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.images import load_images
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.modeling.base import Preset, float_dtype
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.vision import Images, Pixels, VisionLanguageModel
from jaxmodels.models.gptj.model import GPTJForCausalLM
from jaxmodels.models.magma.config import MagmaConfig
from jaxmodels.models.magma.names import NAMES
from jaxmodels.models.magma.resnet import ResNet
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

_PUBLISHED = MagmaConfig(lm_head_size=50400, adapter_config={"mlp": {}})
_HINT = "For MAGMA's original file, use jm.load_magma or `jaxmodels caption --config`."


class ImagePrefix(nnx.Module):
    """Each cell of the ResNet's last grid, row by row, projected to the width of a word."""

    def __init__(self, make: Builder, config: MagmaConfig) -> None:
        dtype = float_dtype(config.vision_dtype or make.dtype)
        make = replace(make, dtype=dtype, role=Role.IMAGE_PROJECTOR)
        embed = Axis("embed", config.hidden_size)
        self.enc = ResNet(
            make.with_role(Role.IMAGE_ENCODER), config.encoder_layers, config.encoder_width
        )
        self.proj = Linear(make, [Axis("channel", 32 * config.encoder_width)], [embed], bias=True)
        self.dropout = Dropout(config.image_embed_dropout_prob)
        self.ln = LayerNorm(make, embed, 1e-5) if config.use_image_embed_layernorm else None

    def __call__(self, pixel_values: Pixels) -> Hidden:
        grid = self.enc(jnp.moveaxis(pixel_values, 1, -1))
        cells = grid.reshape(len(grid), -1, grid.shape[-1])
        tokens = self.dropout(self.proj(cells))
        return tokens if self.ln is None else self.ln(tokens)


@register
class Magma(VisionLanguageModel, GPTJForCausalLM):
    """GPT-J with an `image_prefix`. `model` is the bare `GPTJModel`."""

    config: MagmaConfig
    config_class = MagmaConfig
    checkpoint_names = NAMES
    presets = (Preset("magma", _PUBLISHED, "float16"),)
    training_defaults: ClassVar[Mapping[str, float]] = {
        "b2": 0.95,
        "encoder_rate_with_adapters": 2e-6,
    }
    file_hints: ClassVar[Mapping[str, str]] = {".pt": _HINT}

    def declare(self, make: Builder) -> None:
        self.image_prefix = ImagePrefix(make, self.config)
        self._declare_language_model(make, self.config.lm_config)

    def encode_images(self, pixels: Pixels) -> Hidden:
        return self.image_prefix(pixels.astype(self.config.vision_dtype or self.dtype))

    def preprocess_images(self, images: Images) -> np.ndarray:
        return load_images(images, self.config.image_size)
