"""What a checkpoint says about generation, as defaults for a request's options."""

import json
from collections.abc import Mapping
from typing import Any

from jaxmodels.engine.options import OPTIONS
from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.modeling.config import Config

# Settings that would change the text and that we can't follow, with the value at which they don't.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(("max_time", "dola_layers", "watermarking_config", "sequence_bias")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("constraints", "exponential_decay_length_penalty")),
}
_UNSUPPORTED_WHEN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}


def generation_settings(config: Config, generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The generation config's entries. Old checkpoints have them in the model's config."""
    settings = dict(generation_config or config.extra)
    settings.setdefault("eos_token_id", getattr(config, "eos_token_id", None))
    return settings


def default_options(
    settings: Mapping[str, Any], vocab_size: int, tokenizer_eos: int | None
) -> dict[str, Any]:
    """Many chat models name the token that ends their turns only as their tokenizer's EOS."""
    defaults = {
        name: value
        for name, value in settings.items()
        if name in (*OPTIONS, "max_length") and value is not None
    }
    if defaults.get("top_k") == -1:  # how vLLM spells "off"
        defaults["top_k"] = 0

    stated = defaults.get("eos_token_id", [])
    ends = list(stated) if isinstance(stated, list | tuple) else [stated]
    if tokenizer_eos is not None and tokenizer_eos not in ends:
        ends.append(tokenizer_eos)
    # An EOS outside the vocabulary can never be chosen, so it is no fault of the caller's.
    defaults["eos_token_id"] = [id for id in ends if not is_int(id) or 0 <= id < vocab_size]
    return defaults


def require_supported(
    settings: Mapping[str, Any], *, is_sampling: bool, adapter: str | None = None
) -> None:
    """Going on without such a setting would give another text than the checkpoint's authors'.

    `adapter` names the one from whose folder the settings are, if they aren't the model's.
    """
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_WHEN_SAMPLING if is_sampling else {})
    names = [name for name, off in unsupported.items() if settings.get(name) not in (None, off, [])]
    if not names:
        return
    stated = ", ".join(f"{name}={settings[name]!r:.40}" for name in names)
    if adapter is not None:
        raise JaxModelsError(
            f"The adapter {adapter!r} sets {stated}, which isn't supported. To generate without "
            "that, remove it from the generation_config.json in the adapter's folder."
        )
    raise JaxModelsError(
        f"The generation config sets {stated}, which isn't supported. To generate without "
        "that, set it to None in model.generation_config, or on the command line pass "
        f"--generation-config '{json.dumps(dict.fromkeys(names))}'."
    )
