"""What a checkpoint's generation settings mean for a request: its defaults, or a refusal."""

import json
from collections.abc import Mapping

from jaxmodels.engine.options import OPTIONS, OptionValue
from jaxmodels.errors import JaxModelsError, Json, is_int

# Settings that would change the text and that we can't follow, with the value at which they don't.
_UNSUPPORTED: dict[str, Json] = {
    "num_return_sequences": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "token_healing": False,
    "max_time": None,
    "dola_layers": None,
    "watermarking_config": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "force_words_ids": None,
    "constraints": None,
    "exponential_decay_length_penalty": None,
}
_UNSUPPORTED_WHEN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED_WITH_BEAMS = {
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "renormalize_logits": False,
}


def default_options(
    settings: Mapping[str, Json], vocab_size: int, tokenizer_eos: int | None
) -> dict[str, OptionValue]:
    """The settings that are options. They are checked later, with those of the caller."""
    defaults = {
        name: value for name, value in settings.items() if name in OPTIONS and value is not None
    }
    if defaults.get("top_k") == -1:  # how vLLM spells "off"
        defaults["top_k"] = 0

    stated = defaults.get("eos_token_id", [])
    eos_ids = list(stated) if isinstance(stated, list | tuple) else [stated]
    # Many chat models name the token that ends their turns only as their tokenizer's EOS.
    if tokenizer_eos is not None and tokenizer_eos not in eos_ids:
        eos_ids.append(tokenizer_eos)
    # An EOS outside the vocabulary can never be sampled, so it is no fault of the caller's.
    defaults["eos_token_id"] = [id for id in eos_ids if not is_int(id) or 0 <= id < vocab_size]
    return defaults


def require_supported(
    settings: Mapping[str, Json], *, is_sampling: bool, has_beams: bool, adapter: str | None = None
) -> None:
    """Going on without such a setting would give another text than the checkpoint's authors'.

    `adapter` names the one from whose folder the settings are, if they aren't the model's.
    """
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_WHEN_SAMPLING if is_sampling else {})
    unsupported |= _UNSUPPORTED_WITH_BEAMS if has_beams else {}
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
