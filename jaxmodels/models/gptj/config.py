"""GPT-J's config, and its form in config.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from jaxmodels.errors import JaxModelsError, is_int, unknown
from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import Config, FrozenJson, Shapes
from jaxmodels.models.gptj.finetuneanon import as_gptj, check_finetuneanon_config
from jaxmodels.models.gptj.names import is_neo
from jaxmodels.models.gptj.tensor_shapes import require_among, stored_adapters, stored_sizes

# Of what we add to transformers' files. Raise it when older code would misread a new folder.
FORMAT_VERSION = 2
# transformers would pass over the adapters and compute something else. It fails on this instead.
_ONLY_FOR_US = " (this model has adapters, so only jaxmodels can run it)"

_SITES = ("mlp", "attention")
_NEO_RATES = {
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

    parallel_sublayers = True
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
    }

    model_type: str = field(default="gptj", init=False)
    vocab_size: int = 50400
    lm_head_size: int | None = None
    hidden_size: int = 4096
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    hidden_act: str = "gelu_new"
    max_position_embeddings: int = 2048
    rotary_dim: int = 64
    layer_norm_epsilon: float = 1e-5
    adapter_config: Mapping[str, Any] | None = None
    bos_token_id: int | None = 50256
    eos_token_id: int | tuple[int, ...] | None = 50256

    def __post_init__(self) -> None:
        values = vars(self)
        if self.lm_head_size == self.vocab_size:
            values["lm_head_size"] = None
        super().__post_init__()
        if self.adapter_config is not None:
            values["adapter_config"] = FrozenJson(
                {s: asdict(a) for s, a in self.adapter_options.items()}
            )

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

    @property
    def sums_in_a_block(self) -> int:
        return super().sums_in_a_block + sum(
            each.adapter_type == "normal" for each in self.adapter_options.values()
        )

    @property
    def is_portable(self) -> bool:
        return not self.adapter_config and self.lm_head_size is None

    @property
    def saving_caveat(self) -> str | None:
        if self.is_portable or self.model_type != "gptj":  # it refuses any other type outright
            return None
        return (
            "transformers' GPT-J has no adapters and no lm_head_size, so it refuses this folder, "
            "which only jm.load opens."
        )

    def dropout_rate(self, name: str, default: float = 0.0) -> float:
        return super().dropout_rate(name) or super().dropout_rate(
            _NEO_RATES.get(name, name), default
        )

    def with_vocab_size(self, size: int) -> Self:
        spare_rows = self.lm_head_size if (self.lm_head_size or 0) > size else None
        return replace(self, vocab_size=size, lm_head_size=spare_rows)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json: transformers' GPT-J, or finetuneanon's GPT-Neo."""
        rest = dict(entries)
        if (kind := rest.pop("model_type", cls.model_type)) == "gpt_neo":
            rest = {cls.json_names.get(name, name): v for name, v in as_gptj(rest).items()}
        elif kind not in (cls.model_type, "gptj"):
            raise JaxModelsError(unknown("model_type", kind, [cls.model_type, "gpt_neo"]))
        if not is_int(version := rest.pop("jaxmodels_format", 1), 1) or version > FORMAT_VERSION:
            raise JaxModelsError(f"it is in format {version!r}, from a newer jaxmodels: upgrade")
        if isinstance(activation := rest.get("activation_function"), str):
            rest["activation_function"] = activation.removesuffix(_ONLY_FOR_US)
        return super().from_dict(rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json. transformers refuses one that has adapters."""
        own = super().to_dict()
        own["adapter_config"] = own["adapter_config"] or {}
        if self.is_portable:
            del own["adapter_config"], own["lm_head_size"]
        elif self.adapter_config and self.model_type == "gptj":
            own["activation_function"] += _ONLY_FOR_US
            own["jaxmodels_format"] = 2
        else:
            own["jaxmodels_format"] = 1  # which older releases open too
        return own

    def with_adapters(self, adapter_config: Mapping[str, Any]) -> Self:
        """Adapters can be added, but trained ones would mean something else under other options."""
        changed = replace(self, adapter_config=adapter_config)
        require_among(self.adapter_options, changed.adapter_options)
        return changed

    def check_against(self, entries: Mapping[str, Any]) -> None:
        if entries.get("model_type") == "gpt_neo":
            check_finetuneanon_config(self, entries)
        elif entries.get("adapter_config"):
            require_among(type(self).from_dict(entries).adapter_options, self.adapter_options)

    def for_tensors(self, shapes: Shapes) -> Self:
        """A GPT-Neo config tells neither of MAGMA's adapters nor of its longer head."""
        if not is_neo(shapes):
            return self
        rows = max(self.vocab_size, stored_sizes(shapes).get("lm_head_size", 0))
        adapters = stored_adapters(
            shapes, None if self.adapter_config is None else self.adapter_options
        )
        return replace(
            self,
            lm_head_size=self.lm_head_size or rows,
            tie_word_embeddings=False,
            adapter_config={site: asdict(each) for site, each in adapters.items()} or None,
        )

    def _problems_between_sizes(self) -> list[str]:
        found, turning = super()._problems_between_sizes(), self.rotary_dim
        if not found and (not is_int(turning, 2) or turning % 2 or turning > self.head_dim):
            found.append(f"rotary_dim must be even, from 2 to {self.head_dim}, not {turning!r}")
        if (rows := self.lm_head_size) is not None and not is_int(rows, self.vocab_size):
            found.append(f"lm_head_size must be at least {self.vocab_size}, not {rows!r}")
        if rows is not None and self.tie_word_embeddings:
            found.append("a tied head can't have an lm_head_size of its own")
        return found + _adapter_problems(self.adapter_config, self.hidden_size)


def _adapter_problems(given: Any, width: int) -> list[str]:
    if not isinstance(given, Mapping | None):
        return [
            f'adapters must be a dict like {{"mlp": {{"downsample_factor": 4}}}}, not {given!r}'
        ]
    found, keys = [], [each.name for each in fields(AdapterConfig)]
    for site, entries in (given or {}).items():
        if site not in _SITES:
            found.append(unknown("an adapter on", site, _SITES))
        elif not isinstance(entries, Mapping | None):
            found.append(f"the {site} adapter must be a dict of {', '.join(keys)}")
        elif strange := [key for key in entries or () if key not in keys]:
            found += [unknown(f"the {site} adapter's option", key, keys) for key in strange]
        else:
            problems = AdapterConfig(**entries or {}).problems(width)
            found += [f"the {site} adapter's {problem}" for problem in problems]
    return found
