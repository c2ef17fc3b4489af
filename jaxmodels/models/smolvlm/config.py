"""SmolVLM's config, which holds one for its language model and one for its vision tower."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from jaxmodels.errors import JaxModelsError, is_int, unknown
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.models.llama.config import LlamaConfig

MODEL_TYPES = ("idefics3", "smolvlm")
# These describe a file. Left in a part's config, they would outlive a change of dtype.
_ABOUT_THE_FILE = ("dtype", "torch_dtype", "transformers_version")
_OF_THE_TEXT = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "pad_token_id"),
    "initializer_range",
)


@dataclass(frozen=True, kw_only=True)
class VisionConfig(Config):
    """SigLIP's sizes, with transformers' defaults."""

    is_causal = False

    model_type: str = "idefics3_vision"
    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    num_channels: int = 3
    image_size: int = 224
    patch_size: int = 32
    # It reads no tokens.
    vocab_size: int = fixed(1)
    max_position_embeddings: int = fixed(1)
    pad_token_id: None = fixed()
    tie_word_embeddings: bool = fixed(False)

    @property
    def patches_per_side(self) -> int:
        """Pixels past the last whole patch aren't seen."""
        return self.image_size // self.patch_size

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not (is_int(self.patch_size, 1) and is_int(self.image_size, self.patch_size)):
            found.append(
                "patch_size must be a whole number from 1 to image_size, "
                f"and they are {self.patch_size!r} and {self.image_size!r}"
            )
        if self.num_channels != 3:
            found.append(f"num_channels must be 3, not {self.num_channels!r}")
        return found


_PARTS: dict[str, type[Config]] = {"text_config": LlamaConfig, "vision_config": VisionConfig}


@dataclass(frozen=True, kw_only=True)
class SmolVLMConfig(Config):
    """Its own sizes are those of `text_config`.

    Attributes:
        scale_factor: Each square of this many patches to a side becomes one token.
        image_token_id: Marks an image's tokens in `input_ids`.
    """

    model_type: str = "idefics3"
    text_config: LlamaConfig = field(default_factory=partial(LlamaConfig, vocab_size=128259))
    vision_config: VisionConfig = field(
        default_factory=partial(VisionConfig, image_size=364, patch_size=14)
    )
    scale_factor: int = 2
    image_token_id: int = 128257

    vocab_size: int = fixed()
    hidden_size: int = fixed()
    intermediate_size: int = fixed()
    num_hidden_layers: int = fixed()
    num_attention_heads: int = fixed()
    hidden_act: str = fixed()
    max_position_embeddings: int = fixed()
    pad_token_id: int | None = fixed()
    initializer_range: float = fixed()

    def __post_init__(self) -> None:
        vars(self).update({name: getattr(self.text_config, name) for name in _OF_THE_TEXT})
        super().__post_init__()

    @property
    def eos_token_id(self) -> Any:
        return self.text_config.eos_token_id

    @property
    def image_size(self) -> int:
        """The side of a tile."""
        return self.vision_config.image_size

    @property
    def tokens_per_image(self) -> int:
        """How many places a tile takes in a row."""
        return (self.vision_config.patches_per_side // self.scale_factor) ** 2

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        parts = {name: _read_part(name, entries.get(name)) for name in _PARTS}
        return super().from_dict({**entries, **parts})

    def to_dict(self) -> dict[str, Any]:
        own = ("model_type", "scale_factor", "image_token_id", "tie_word_embeddings")
        parts = {name: getattr(self, name).to_dict() for name in _PARTS}
        return {**self.extra, **{name: getattr(self, name) for name in own}, **parts}

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, text_config=self.text_config.with_vocab_size(size))

    def with_layers(self, count: int) -> Self:
        return replace(self, text_config=self.text_config.with_layers(count))

    def _problems(self) -> list[str]:
        """Each part has checked its own sizes."""
        side, factor = self.vision_config.patches_per_side, self.scale_factor
        found = []
        if self.model_type not in MODEL_TYPES:
            found.append(unknown("model_type", self.model_type, MODEL_TYPES))
        if not is_int(factor, 1) or side % factor:
            found.append(f"scale_factor must divide the {side} patches of a side, not {factor!r}")
        if not (is_int(self.image_token_id, 0) and self.image_token_id < self.vocab_size):
            found.append(
                f"image_token_id must be an id in the vocabulary, not {self.image_token_id!r}"
            )
        if not isinstance(tied := self.tie_word_embeddings, bool):
            found.append(f"tie_word_embeddings must be true or false, not {tied!r}")
        return found


def _read_part(name: str, entries: Any) -> Config:
    try:
        if not isinstance(entries, Mapping):
            raise JaxModelsError(f"it must be an object with that part's sizes, not {entries!r}")
        kept = {k: v for k, v in entries.items() if k not in _ABOUT_THE_FILE and k[:1] != "_"}
        return _PARTS[name].from_dict(kept)
    except JaxModelsError as error:
        problems = [f"{name}: {problem}" for problem in error.problems]
        raise JaxModelsError("This SmolVLMConfig isn't valid:", problems) from None
