"""What the original MAGMA's YAML settings mean, and what it fixes in its code instead."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.config import Shapes
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.magma.config import MagmaConfig

GPTJ_6B = GPTJConfig(vocab_size=50258, lm_head_size=50400)
SAMPLING = {"do_sample": True, "max_new_tokens": 100, "temperature": 0.7, "top_p": 0.9}

_ENCODERS: dict[str, dict[str, Any]] = {
    "clip_resnet": {"encoder_layers": (4, 6, 10, 6), "encoder_width": 80, "image_size": 288},
    "clip_resnet_large": {"encoder_layers": (6, 8, 18, 8), "encoder_width": 96, "image_size": 384},
}
_OTHER_ENCODERS = {"clip": "a vision transformer", "nfresnet50": "a normalizer-free ResNet"}


def options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `MagmaConfig` that the settings give. The other settings are for training."""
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
    rate = settings.get("image_embed_dropout_prob", 0.0)
    is_exponent = isinstance(rate, str) and re.fullmatch(r"\d+e-\d+", rate)  # PyYAML wants a dot
    return _ENCODERS[name] | {
        "adapter_config": settings.get("adapter_config") or {},
        "use_image_embed_layernorm": settings.get("use_image_embed_layernorm", False),
        "image_embed_dropout_prob": float(rate) if is_exponent else rate,
    }


def with_encoder(config: MagmaConfig, settings: Mapping[str, Any], shapes: Shapes) -> MagmaConfig:
    """Hold the named encoder against the tensors. One of another width is sized from them."""
    if ("image_prefix.ln.weight" in shapes) > config.use_image_embed_layernorm:
        raise JaxModelsError(
            "The checkpoint normalizes its image tokens: set use_image_embed_layernorm to true."
        )
    name, size = settings["encoder_name"], settings.get("image_size", config.image_size)
    (width, *_) = shapes.get("image_prefix.enc.bn3.weight") or (config.encoder_width,)
    stored = next((n for n, each in _ENCODERS.items() if each["encoder_width"] == width), None)
    if stored is None:
        pattern = r"image_prefix\.enc\.layer([1-4])\.(\d{1,3})\."
        blocks = [(int(m[1]), int(m[2])) for tensor in shapes if (m := re.match(pattern, tensor))]
        depths = [1 + max((i for s, i in blocks if s == n), default=0) for n in (1, 2, 3, 4)]
        return replace(config, encoder_layers=tuple(depths), encoder_width=width, image_size=size)
    if stored != name:
        raise JaxModelsError(
            f"The checkpoint holds {stored}, but the YAML's encoder_name is {name}."
        )
    if size != config.image_size:
        warnings.warn(
            f"The YAML's image_size is {size}, but as in the original, {name} always sees "
            f"{config.image_size} pixels.",
            stacklevel=4,
        )
    return config
