"""What the original MAGMA's YAML settings mean, and what it fixes in its code instead."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from jax.typing import DTypeLike

from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.modeling.config import Shapes
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.magma.config import MagmaConfig, language_model_fields

GPTJ_6B = GPTJConfig(vocab_size=50258, lm_head_size=50400)
SAMPLING = {"do_sample": True, "max_new_tokens": 100, "temperature": 0.7, "top_p": 0.9}
TOKENIZER = "openai-community/gpt2"  # the original has none of its own


class _EncoderSizes(NamedTuple):
    encoder_layers: tuple[int, ...]
    encoder_width: int
    image_size: int


_ENCODERS = {
    "clip_resnet": _EncoderSizes((4, 6, 10, 6), 80, 288),
    "clip_resnet_large": _EncoderSizes((6, 8, 18, 8), 96, 384),
}
_OTHER_ENCODERS = {"clip": "a vision transformer", "nfresnet50": "a normalizer-free ResNet"}


def config_of(
    settings: Mapping[str, Json], language: GPTJConfig, vision_dtype: DTypeLike | None
) -> MagmaConfig:
    """The model that the settings describe. Their other keys are for training."""
    rate = settings.get("image_embed_dropout_prob", 0.0)
    if isinstance(rate, str) and re.fullmatch(r"\d+e-\d+", rate):  # PyYAML wants a dot in a float
        rate = float(rate)
    inherited = language_model_fields(language)
    inherited["adapter_config"] = settings.get("adapter_config") or {}
    return MagmaConfig(
        **inherited,
        **_named_encoder(settings)._asdict(),
        use_image_embed_layernorm=settings.get("use_image_embed_layernorm", False),
        image_embed_dropout_prob=rate,
        vision_dtype=vision_dtype,
    )


def with_encoder(config: MagmaConfig, settings: Mapping[str, Json], shapes: Shapes) -> MagmaConfig:
    """Hold the named encoder against the tensors. One of another width is sized from them."""
    if "image_prefix.ln.weight" in shapes and not config.use_image_embed_layernorm:
        raise JaxModelsError(
            "The checkpoint normalizes its image tokens: set use_image_embed_layernorm to true."
        )
    stem_shape = shapes.get("image_prefix.enc.bn3.weight")
    width = stem_shape[0] if stem_shape else config.encoder_width
    size = settings.get("image_size", config.image_size)
    stored = [name for name, sizes in _ENCODERS.items() if sizes.encoder_width == width]
    if not stored:
        return replace(config, encoder_layers=_depths(shapes), encoder_width=width, image_size=size)

    name = settings["encoder_name"]
    if name not in stored:
        raise JaxModelsError(
            f"The checkpoint holds {stored[0]}, but the YAML's encoder_name is {name}."
        )
    if size != config.image_size:
        warnings.warn(
            f"The YAML's image_size is {size}, but as in the original, {name} always sees "
            f"{config.image_size} pixels.",
            stacklevel=3,
        )
    return config


def _named_encoder(settings: Mapping[str, Json]) -> _EncoderSizes:
    name = settings.get("encoder_name")
    if not isinstance(name, str):
        raise JaxModelsError(f"The YAML needs an encoder_name: {' or '.join(_ENCODERS)}.")
    if name in _OTHER_ENCODERS:
        raise JaxModelsError(
            f"encoder_name {name!r} is {_OTHER_ENCODERS[name]}, which isn't supported. "
            f"Only CLIP's ResNets are: {' and '.join(_ENCODERS)}."
        )
    if name not in _ENCODERS:
        raise JaxModelsError(unknown("encoder_name", name, _ENCODERS))
    return _ENCODERS[name]


def _depths(shapes: Shapes) -> tuple[int, ...]:
    """How many blocks the tensors show in each of the ResNet's stages."""
    depths = [1, 1, 1, 1]
    for name in shapes:
        match = re.match(r"image_prefix\.enc\.layer([1-4])\.(\d{1,3})\.", name)
        if match:
            stage, block = int(match[1]) - 1, int(match[2])
            depths[stage] = max(depths[stage], block + 1)
    return tuple(depths)
