"""MAGMA (Eichenberg et al., 2022): an image becomes a row of tokens that GPT-J reads like words."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.cache import Cache
from jaxmodels.layers.dropout import Key, dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.models.base import float_dtype, require_weights
from jaxmodels.models.gptj.model import GPTJForCausalLM
from jaxmodels.models.magma.config import MagmaConfig
from jaxmodels.models.magma.inputs import check_images, check_marked_ids
from jaxmodels.models.magma.names import NAMES
from jaxmodels.models.magma.resnet import ResNet
from jaxmodels.models.outputs import Output
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder

Pixels = Float[Array, "images 3 size size"]


class ImagePrefix(nnx.Module):
    """Each cell of the ResNet's last grid, row by row, projected to the width of a word."""

    def __init__(self, make: Builder, config: MagmaConfig) -> None:
        make = replace(make, dtype=float_dtype(config.vision_dtype or make.dtype))
        embed = Axis("embed", config.hidden_size)
        self.enc = ResNet(make, config.encoder_layers, config.encoder_width)
        self.proj = Linear(make, [Axis("channel", 32 * config.encoder_width)], [embed], bias=True)
        self.dropout = config.image_embed_dropout_prob
        self.ln = LayerNorm(make, embed, 1e-5) if config.use_image_embed_layernorm else None
        self.dtype = make.dtype

    def __call__(self, pixel_values: Pixels, key: Key = None) -> Hidden:
        grid = self.enc(jnp.moveaxis(pixel_values, 1, -1).astype(self.dtype))
        tokens = dropout(self.proj(grid.reshape(len(grid), -1, grid.shape[-1])), self.dropout, key)
        return tokens if self.ln is None else self.ln(tokens)


class Magma(GPTJForCausalLM):
    """GPT-J with an `image_prefix`. `model` is the bare `GPTJModel`."""

    config: MagmaConfig
    config_class = MagmaConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        self.image_prefix = ImagePrefix(make, self.config)
        self._declare_language_model(make, self.config.lm_config)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        *,
        pixel_values: ArrayLike | None = None,
        dropout_key: Key = None,
        inputs_embeds: ArrayLike | None = None,
        cache: Cache | None = None,
        output_hidden_states: bool = False,
    ) -> Output:
        """Compute logits as GPT-J does. `pixel_values` go through `embed_inputs` first."""
        if pixel_values is not None:
            if input_ids is None or inputs_embeds is not None:
                raise JaxModelsError("pixel_values go with input_ids, not with inputs_embeds.")
            inputs_embeds = self.embed_inputs(input_ids, pixel_values, dropout_key=dropout_key)
        return super().__call__(
            input_ids if pixel_values is None else None,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            output_hidden_states=output_hidden_states,
        )

    def embed_images(self, pixel_values: ArrayLike, *, dropout_key: Key = None) -> Hidden:
        """The tokens of images from `jm.load_images`: (images, tokens_per_image, hidden_size)."""
        require_weights(self)
        pixels = check_images(self.config, pixel_values, dropout_key, "images")
        return self.layout.run(_embed_images, self, pixels, dropout_key)

    def embed_inputs(
        self, input_ids: ArrayLike, pixel_values: ArrayLike, *, dropout_key: Key = None
    ) -> Hidden:
        """The embeddings of words and images together, for `inputs_embeds`.

        Args:
            input_ids: (batch, seq), with `config.image_token_id` at `config.tokens_per_image`
                places for each image. Under jit, a row with a wrong number of them gives NaN.
            pixel_values: (batch, 3, size, size), or (batch, images, 3, size, size). Each row
                takes its own in order, and may leave the last ones unused.
            dropout_key: A JAX random key turns on the dropout of the image prefix.
        """
        require_weights(self)
        ids, pixels = check_marked_ids(self.config, input_ids, pixel_values, dropout_key)
        return self.layout.run(_embed, self, ids, pixels, dropout_key)


@jax.jit
def _embed_images(model: Magma, pixels: Pixels, key: Key) -> Hidden:
    layout, count = model.layout, len(pixels)
    pixels = layout.constrain(pad_to(pixels, [layout.padded(Axis("batch", count))]), "batch")
    return layout.trim(model.image_prefix(pixels, key).astype(model.dtype), count)


@jax.jit
def _embed(model: Magma, ids: Int[Array, "batch seq"], pixels: jax.Array, key: Key) -> Hidden:
    images = _embed_images(model, pixels.reshape(-1, *pixels.shape[-3:]), key)
    images = images.reshape(len(ids), -1, images.shape[-1])
    marked = (ids == model.config.image_token_id)[..., None]
    count = jnp.cumsum(marked, axis=1)
    placed = jnp.take_along_axis(images, jnp.maximum(count - 1, 0), axis=1)  # NaN past the end
    embeds = jnp.where(marked, placed, model.model.embed_tokens(ids))
    return jnp.where(count[:, -1:] % model.config.tokens_per_image, jnp.nan, embeds)
