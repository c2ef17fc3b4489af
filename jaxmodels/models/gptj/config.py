"""GPT-J's config, and its form in config.json."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import ClassVar, Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, unknown
from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.modeling.field_types import NonNegative, Size
from jaxmodels.models.gptj.finetuneanon import as_gptj

# Of what we add to transformers' files. Raise it when older code would misread a new folder.
FORMAT_VERSION = 2
# transformers would pass over the adapters and compute something else. With this after the name of
# the activation, it fails instead.
_ADAPTERS_MARK = " (this model has adapters, so only jaxmodels can run it)"

_ADAPTER_SITES = ("mlp", "attention")
_DROPOUT_KEYS_IN_GPT_NEO = {
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embed_dropout",
    "resid_pdrop": "resid_dropout",
}


@dataclass(frozen=True, kw_only=True)
class GPTJConfig(Config):
    """The architecture, under transformers' names. The defaults are GPT-J 6B's.

    Attributes:
        vocab_size: The rows of the embedding matrix, and the width of the logits.
        lm_head_size: The rows of the head, if it stores more than that.
        rotary_dim: How many of each head's channels turn with the position.
        adapter_config: For "mlp", "attention" or both, a dict of `adapter_type` ("normal",
            "parallel" or "scaled_parallel"), `downsample_factor` (4) and `add_layernorm` (False).
    """

    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
    }

    model_type: str = fixed("gptj")
    vocab_size: int = 50400
    lm_head_size: Size | None = None
    hidden_size: int = 4096
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    hidden_act: str = "gelu_new"
    max_position_embeddings: int = 2048
    rotary_dim: Size = 64
    layer_norm_epsilon: NonNegative = 1e-5
    adapter_config: Mapping[str, Json] | None = None
    bos_token_id: int | None = 50256
    eos_token_id: int | tuple[int, ...] | None = 50256

    @property
    def head_rows(self) -> int:
        """How many rows the output head stores."""
        return self.lm_head_size or self.vocab_size

    @property
    def rotary(self) -> Rotary:
        """The position embedding, for a `jm.Decoder`."""
        longest = self.max_position_embeddings
        return Rotary(head_dim=self.rotary_dim, max_position_embeddings=longest, interleaved=True)

    @property
    def adapter_options(self) -> dict[str, AdapterConfig]:
        """`adapter_config` with its defaults filled in."""
        given = self.adapter_config or {}
        return {
            site: AdapterConfig(**given[site]) for site in sorted(given) if given[site] is not None
        }

    def dropout_rate(self, name: str, default: float = 0.0) -> float:
        neo_name = _DROPOUT_KEYS_IN_GPT_NEO.get(name, name)
        return super().dropout_rate(name) or super().dropout_rate(neo_name, default)

    def with_vocab_size(self, size: int) -> Self:
        has_spare_rows = self.lm_head_size is not None and self.lm_head_size > size
        lm_head_size = self.lm_head_size if has_spare_rows else None
        return replace(self, vocab_size=size, lm_head_size=lm_head_size)

    def derived_values(self) -> JsonObject:
        # One spelling for each model, so that equal models have equal configs.
        values = super().derived_values()
        if self.lm_head_size == self.vocab_size:
            values["lm_head_size"] = None
        if self.adapter_config is not None and not any(self._adapter_problems()):
            adapters = self.adapter_options.items()
            values["adapter_config"] = {site: asdict(adapter) for site, adapter in adapters}
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            yield f"rotary_dim must be even, from 2 to {self.head_dim}, not {self.rotary_dim}"
        if self.head_rows < self.vocab_size:
            yield f"lm_head_size must be at least {self.vocab_size}, not {self.lm_head_size}"
        if self.lm_head_size is not None and self.tie_word_embeddings:
            yield "a tied head can't have an lm_head_size of its own"
        yield from self._adapter_problems()

    def _adapter_problems(self) -> Iterator[str]:
        if not isinstance(self.adapter_config, Mapping | None):
            example = '{"mlp": {"downsample_factor": 4}}'
            yield f"adapters must be a dict like {example}, not {self.adapter_config!r}"
            return
        for site, options in (self.adapter_config or {}).items():
            if site not in _ADAPTER_SITES:
                yield unknown("an adapter on", site, _ADAPTER_SITES)
            elif options is not None:
                yield from _option_problems(site, options, self.hidden_size)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json: transformers' GPT-J, or finetuneanon's GPT-Neo."""
        entries = dict(entries)
        model_type = entries.pop("model_type", cls.model_type)
        if model_type == "gpt_neo":
            renamed = as_gptj(entries).items()
            entries = {cls.json_names.get(name, name): value for name, value in renamed}
        elif model_type not in (cls.model_type, "gptj"):
            raise JaxModelsError(unknown("model_type", model_type, [cls.model_type, "gpt_neo"]))

        version = entries.pop("jaxmodels_format", 1)
        if not is_int(version, 1) or version > FORMAT_VERSION:
            raise JaxModelsError(f"it is in format {version!r}, from a newer jaxmodels: upgrade")
        activation = entries.get("activation_function")
        if isinstance(activation, str):
            entries["activation_function"] = activation.removesuffix(_ADAPTERS_MARK)
        return super().from_dict(entries)

    def to_dict(self) -> JsonObject:
        """The contents of a config.json. transformers refuses one that has adapters."""
        entries = super().to_dict()
        is_gptj = self.model_type == "gptj"  # transformers refuses a subclass's type as it is
        if is_gptj and not self.adapter_config and self.lm_head_size is None:
            del entries["adapter_config"], entries["lm_head_size"]
            return entries
        entries["adapter_config"] = entries["adapter_config"] or {}
        entries["jaxmodels_format"] = 1  # which older releases open too
        if is_gptj and self.adapter_config:
            entries["activation_function"] += _ADAPTERS_MARK
            entries["jaxmodels_format"] = 2
        return entries


def _option_problems(site: str, options: Json, width: int) -> list[str]:
    names = [spec.name for spec in fields(AdapterConfig)]
    if not isinstance(options, Mapping):
        return [f"the {site} adapter must be a dict of {', '.join(names)}"]
    unknown_names = [name for name in options if name not in names]
    if unknown_names:
        return [unknown(f"the {site} adapter's option", name, names) for name in unknown_names]
    problems = AdapterConfig(**options).problems(width)
    return [f"the {site} adapter's {problem}" for problem in problems]
