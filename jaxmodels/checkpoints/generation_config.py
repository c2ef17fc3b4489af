"""What a checkpoint says about generation, and adding end tokens to that."""

from collections.abc import Mapping, Sequence, Set

from jaxmodels.errors import Json, JsonObject
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config

# What a new generation_config.json takes over from a config.json, whose settings it then hides.
_INHERITED_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_length",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "decoder_start_token_id",
    "min_length",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "no_repeat_ngram_size",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


def generation_settings(config: Config, generation_config: Mapping[str, Json]) -> JsonObject:
    """The generation config's entries. Checkpoints older than that file have them in the config."""
    settings = dict(generation_config or config.extra)
    if config.composite is not None and config.composite.entries.get("eos_token_id") is not None:
        settings.setdefault("eos_token_id", config.composite.entries["eos_token_id"])
    settings.setdefault("eos_token_id", getattr(config, "eos_token_id", None))
    return settings


def stopping_at(
    model: Model, ends: Set[int], special_ids: Set[int] | None = None
) -> Mapping[str, Json]:
    """The model's generation config, with `ends` among its EOS, which other programs stop at.

    A base model would otherwise run on past the end of a turn, and a new one past its tokenizer's
    EOS. The default EOS of a new config may be any word to that tokenizer. Given the tokenizer's
    `special_ids`, such a one is dropped.
    """
    config = model.config
    eos_ids = _as_list(generation_settings(config, model.generation_config)["eos_token_id"])
    if ends <= set(eos_ids):
        return model.generation_config
    if special_ids is not None:
        config_eos_ids = _as_list(generation_settings(config, {})["eos_token_id"])
        words = set(config_eos_ids) - special_ids - ends
        eos_ids = [token for token in eos_ids if token not in words]
    entries = dict(model.generation_config) or _inherited_settings(config)
    return entries | {"eos_token_id": eos_ids + sorted(ends - set(eos_ids))}


def _inherited_settings(config: Config) -> JsonObject:
    entries = config.to_dict()
    return {key: entries[key] for key in _INHERITED_KEYS if entries.get(key) is not None}


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    if ids is None:
        return []
    return list(ids) if isinstance(ids, Sequence) else [ids]
