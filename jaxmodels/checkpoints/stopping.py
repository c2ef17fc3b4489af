"""The end tokens in a generation config, which are all that other programs stop at."""

from collections.abc import Mapping, Set
from typing import Any

from jaxmodels.modeling.base import Model

# What configs that are older than generation_config.json say about generation.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


def stopping_at(
    model: Model, ends: Set[int], special_ids: Set[int] | None = None
) -> Mapping[str, Any]:
    """The model's generation config, with `ends` among its EOS.

    A base model would otherwise run on past the end of a turn, and a new one past its tokenizer's
    EOS. The EOS of a new config may be any word to that tokenizer. Given the tokenizer's
    `special_ids`, such a one is dropped.
    """
    config = model.config.to_dict()
    entries = dict(model.generation_config) or {
        key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None
    }
    stated = _as_list(entries.get("eos_token_id", config.get("eos_token_id")))
    if ends <= set(stated):
        return model.generation_config
    if special_ids is not None:
        words = set(_as_list(config.get("eos_token_id"))) - special_ids - ends
        stated = [token for token in stated if token not in words]
    return entries | {"eos_token_id": stated + sorted(ends - set(stated))}


def _as_list(ids: int | list[int] | tuple[int, ...] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)
