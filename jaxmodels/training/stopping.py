"""Making a trained language model stop where its training data did."""

from collections.abc import Set

from jaxmodels.models.base import Model

# What configs that are older than generation_config.json say about generation.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


def stop_at(model: Model, learned_ends: Set[int], special_ids: Set[int]) -> None:
    """Add the tokens that `model` learned to end with to the EOS of its generation config.

    A base model would otherwise run on past the end of a turn, and a new one past its tokenizer's
    EOS. The EOS of a new config may be any word to that tokenizer, and is then dropped.
    """
    config = model.config.to_dict()
    entries = dict(model.generation_config) or {
        key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None
    }
    stated = _as_list(entries.get("eos_token_id", config.get("eos_token_id")))
    if learned_ends <= set(stated):
        return
    words = set(_as_list(config.get("eos_token_id"))) - special_ids - learned_ends
    kept = [token for token in stated if token not in words]
    model.generation_config = entries | {"eos_token_id": kept + sorted(learned_ends - set(kept))}


def _as_list(ids: int | list[int] | tuple[int, ...] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)
