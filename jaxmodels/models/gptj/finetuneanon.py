"""The config of finetuneanon's fork of transformers, which stores GPT-J as a GPT-Neo."""

from collections.abc import Mapping

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int
from jaxmodels.modeling.config import Config

_NEO_DEFAULTS = {"vocab_size": 50257, "hidden_size": 2048, "num_layers": 24, "num_heads": 16}
_RENAMED_KEYS = {"num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
_KEYS_ONLY_IN_NEO = ("jax", "rotary", "attention_layers", "attention_types", "window_size")
_COMPARED_SIZES = {
    "hidden_size": "hidden size",
    "num_attention_heads": "heads",
    "num_hidden_layers": "layers",
    "vocab_size": "vocabulary size",
    "rotary_dim": "rotary dimension",
    "intermediate_size": "feed-forward width",
    "lm_head_size": "rows of the head",
}


def check_finetuneanon_config(config: Config, finetuneanon_config: object) -> None:
    """Check that a finetuneanon GPT-Neo config describes the GPT-J that `config` does.

    Args:
        config: A `jm.GPTJConfig`.
        finetuneanon_config: The contents of a config.json, or a transformers config.

    Raises:
        JaxModelsError: Listing each setting that makes it another architecture, and each size
            that differs, with both values.
    """
    entries = finetuneanon_config
    if hasattr(entries, "to_dict"):
        entries = entries.to_dict()
    if not hasattr(config, "rotary_dim") or not isinstance(entries, Mapping):
        raise JaxModelsError("Pass a jm.GPTJConfig, and then a finetuneanon config or its dict.")
    sizes = {name: value for name, value in as_gptj(entries).items() if value is not None}
    problems = architecture_problems(entries)
    refuse_mismatch(problems + size_problems(config, sizes, "the finetuneanon config"))


def architecture_problems(entries: Mapping[str, Json]) -> list[str]:
    """The settings that make this GPT-Neo something other than a GPT-J."""
    problems = []
    if not entries.get("jax"):
        problems.append(
            "jax isn't true, so attention is unscaled and the feed-forward comes after it, "
            "with a second norm. GPT-J scales attention and runs the two side by side"
        )
    if not entries.get("rotary"):
        problems.append("rotary isn't true, so positions come from a table. GPT-J's are rotary")
    if not (entries.get("attention_layers") or entries.get("attention_types")):
        problems.append("attention_types is missing, so every other layer is local, not global")
    for key in ("attention_layers", "attention_types"):
        other_types = sorted(_strings(entries.get(key)) - {"global"})
        if other_types:
            problems.append(
                f"{key} has {' and '.join(other_types)} attention, which sees only a window. "
                "GPT-J's is global in every layer"
            )
    return problems


def size_problems(config: Config, sizes: Mapping[str, Json], source: str) -> list[str]:
    """Where `sizes`, which came from `source`, differ from those that `config` states."""
    problems = []
    for name, label in _COMPARED_SIZES.items():
        expected = getattr(config, name)
        if expected is not None and name in sizes and sizes[name] != expected:
            problems.append(
                f"{label} ({name}) is {expected} in the GPT-J config, "
                f"but {sizes[name]!r} in {source}"
            )
    return problems


def refuse_mismatch(problems: list[str], advice: str = "") -> None:
    if problems:
        raise JaxModelsError("The checkpoint isn't the GPT-J that was asked for:", problems, advice)


def as_gptj(entries: Mapping[str, Json]) -> JsonObject:
    """The same settings under `GPTJConfig`'s names, whether or not they describe a GPT-J."""
    settings = {
        _RENAMED_KEYS.get(key, key): value
        for key, value in {**_NEO_DEFAULTS, **entries}.items()
        if key not in _KEYS_ONLY_IN_NEO
    }
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    if settings.get("rotary_dim") is None and is_int(width, 1) and is_int(heads, 1):
        settings["rotary_dim"] = width // heads
    return settings


def _strings(value: Json) -> set[str]:
    """At any depth, since `attention_types` is nested in more than one way."""
    if isinstance(value, list | tuple):
        return {string for item in value for string in _strings(item)}
    return {value} if isinstance(value, str) else set()
