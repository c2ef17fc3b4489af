"""The config of finetuneanon's fork of transformers, which stores GPT-J as a GPT-Neo."""

from collections.abc import Mapping
from typing import Any

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.modeling.config import Config

_RENAMED = {"num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
_DEFAULTS = {"vocab_size": 50257, "hidden_size": 2048, "num_layers": 24, "num_heads": 16}
_ONLY_NEO = ("jax", "rotary", "attention_layers", "attention_types", "window_size")
_COMPARED = {
    "hidden_size": "hidden size",
    "num_attention_heads": "heads",
    "num_hidden_layers": "layers",
    "vocab_size": "vocabulary size",
    "rotary_dim": "rotary dimension",
    "intermediate_size": "feed-forward width",
    "lm_head_size": "rows of the head",
}


def check_finetuneanon_config(config: Config, finetuneanon_config: Any) -> None:
    """Check that a finetuneanon GPT-Neo config describes the GPT-J that `config` does.

    Args:
        config: A `jm.GPTJConfig`.
        finetuneanon_config: The contents of a config.json, or a transformers config.

    Raises:
        JaxModelsError: Listing each setting that makes it another architecture, and each size
            that differs, with both values.
    """
    theirs = getattr(finetuneanon_config, "to_dict", lambda: finetuneanon_config)()
    if not hasattr(config, "rotary_dim") or not isinstance(theirs, Mapping):
        raise JaxModelsError("Pass a jm.GPTJConfig, and then a finetuneanon config or its dict.")
    sizes = {name: value for name, value in as_gptj(theirs).items() if value is not None}
    problems = architecture_problems(theirs)
    refuse_mismatch(problems + size_problems(config, sizes, "the finetuneanon config"))


def architecture_problems(entries: Mapping[str, Any]) -> list[str]:
    found = []
    if not entries.get("jax"):
        found.append(
            "jax isn't true, so attention is unscaled and the feed-forward comes after it, "
            "with a second norm. GPT-J scales attention and runs the two side by side"
        )
    if not entries.get("rotary"):
        found.append("rotary isn't true, so positions come from a table. GPT-J's are rotary")
    stated = {key: entries.get(key) for key in ("attention_layers", "attention_types")}
    if not any(stated.values()):
        found.append("attention_types is missing, so every other layer is local, not global")
    for key, value in stated.items():
        if others := sorted(_strings(value) - {"global"}):
            found.append(
                f"{key} has {' and '.join(others)} attention, which sees only a window. "
                "GPT-J's is global in every layer"
            )
    return found


def size_problems(config: Config, sizes: Mapping[str, Any], source: str) -> list[str]:
    return [
        f"{label} ({name}) is {ours} in the GPT-J config, but {sizes[name]!r} in {source}"
        for name, label in _COMPARED.items()
        if (ours := getattr(config, name)) is not None and sizes.get(name, ours) != ours
    ]


def refuse_mismatch(problems: list[str], advice: str = "") -> None:
    if problems:
        raise JaxModelsError("The checkpoint isn't the GPT-J that was asked for:", problems, advice)


def as_gptj(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings under `GPTJConfig`'s names, whether or not they describe a GPT-J."""
    ours = {_RENAMED.get(k, k): v for k, v in (_DEFAULTS | dict(entries)).items()}
    width, heads = ours["hidden_size"], ours["num_attention_heads"]
    if ours.get("rotary_dim") is None and is_int(width, 1) and is_int(heads, 1):
        ours["rotary_dim"] = width // heads
    return {name: value for name, value in ours.items() if name not in _ONLY_NEO}


def _strings(value: Any) -> set[str]:
    """At any depth, since `attention_types` is nested in more than one way."""
    if isinstance(value, list | tuple):
        return set().union(*map(_strings, value))
    return {value} if isinstance(value, str) else set()
