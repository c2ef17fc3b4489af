"""The options of one request: the caller's, over the checkpoint's, over the library's defaults.

`Options.resolve` merges and checks them. To add an option, give it a name in `OPTIONS`, a check in
`_check_values` and a field in `Options`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxmodels.engine.sampling import SAMPLING_OPTIONS, Sampling
from jaxmodels.errors import (
    JaxModelsError,
    Json,
    is_int,
    is_number,
    require_int,
    require_seed,
    unknown,
)
from jaxmodels.text.probes import EFFORTS

OptionValue = Any  # as a caller or a generation config has it, before it is checked
OptionValues = Mapping[str, OptionValue]

DEFAULT_NEW_TOKENS = 256
MOST_TOP_LOGPROBS = 20
MOST_BIASES = 300
_MAX_LOOKUP_TOKENS = 1024

_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
OPTIONS = (
    "max_new_tokens",
    "do_sample",
    *SAMPLING_OPTIONS,
    *_PENALTIES,
    "logit_bias",
    "stop_strings",
    "seed",
    "top_logprobs",
    "prompt_logprobs",
    "json_schema",
    "adapter",
    "prompt_lookup_num_tokens",
    *_CHAT_OPTIONS,
    "tool_choice",
    "thinking_token_budget",
)


class TooLong(JaxModelsError):
    """A prompt, or the answer that was asked for, doesn't fit."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked, and with every default filled in. `jm.Generator` says what each means."""

    sampling: Sampling
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    top_logprobs: int
    prompt_logprobs: bool
    prompt_lookup_num_tokens: int
    adapter: str | None

    json_schema: Mapping[str, Json] | None
    tool_choice: str  # "auto", "none", "required", or the name of a tool
    thinking_token_budget: int | None
    chat: OptionValues  # the options that only a conversation takes

    max_new_tokens: int | None  # as the caller asked: a prompt that leaves less room is an error
    default_new_tokens: int | None  # the checkpoint's, which gives way to the context
    default_length: int | None  # the checkpoint's `max_length`, likewise
    has_default_eos: bool  # then a conversation's reply also ends where its template ends a turn
    stop_strings: tuple[str, ...]
    stop_ids: Mapping[int, str] = field(default_factory=dict)  # those that are special tokens

    @classmethod
    def resolve(cls, given: OptionValues, defaults: OptionValues) -> "Options":
        """An option that is None counts as not given."""
        problems = [unknown("The option", name, OPTIONS) for name in given if name not in OPTIONS]
        if problems:
            raise JaxModelsError("\n".join(problems))
        given = {name: value for name, value in given.items() if value is not None}
        merged = {**defaults, **given}
        _check_values(given, merged)
        return cls(
            sampling=_sampling(given, merged),
            presence_penalty=merged.get("presence_penalty", 0.0),
            frequency_penalty=merged.get("frequency_penalty", 0.0),
            logit_bias=_logit_bias(given.get("logit_bias", {})),
            seed=merged.get("seed", 0),
            top_logprobs=merged.get("top_logprobs", 0),
            prompt_logprobs=merged.get("prompt_logprobs", False),
            prompt_lookup_num_tokens=merged.get("prompt_lookup_num_tokens", 0),
            adapter=given.get("adapter"),
            json_schema=given.get("json_schema"),
            tool_choice=given.get("tool_choice", "auto"),
            thinking_token_budget=given.get("thinking_token_budget"),
            chat={name: given[name] for name in _CHAT_OPTIONS if name in given},
            max_new_tokens=given.get("max_new_tokens"),
            default_new_tokens=defaults.get("max_new_tokens"),
            default_length=defaults.get("max_length"),
            has_default_eos="eos_token_id" not in given,
            stop_strings=_stop_strings(merged.get("stop_strings", ())),
        )

    @property
    def ending_ids(self) -> list[int]:
        """The tokens that end a completion."""
        return [*self.sampling.eos_ids, *self.stop_ids]

    def ending_turn_at(self, tokens: Iterable[int]) -> "Options":
        """With those as EOS too, unless the caller has said which those are."""
        eos_ids = tuple(dict.fromkeys([*self.sampling.eos_ids, *tokens]))
        if not self.has_default_eos:
            return self
        return replace(self, sampling=replace(self.sampling, eos_token_id=eos_ids))

    def new_tokens_after(self, prompt_length: int, max_length: int) -> int:
        """The most tokens that an answer may have, if it and its prompt can have `max_length`."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.default_new_tokens is not None:
            default = self.default_new_tokens
        elif self.default_length is not None and self.default_length > prompt_length:
            default = self.default_length - prompt_length
        else:
            default = max(DEFAULT_NEW_TOKENS, self.sampling.min_new_tokens)
        return min(default, max_length - prompt_length)


def _check_values(given: OptionValues, merged: OptionValues) -> None:
    """All but those of `Sampling`, which checks its own, and the stop strings."""
    for name in ("max_new_tokens", "max_length"):
        require_int(name, merged.get(name, 1), 1)
    for name, limit in [
        ("prompt_lookup_num_tokens", _MAX_LOOKUP_TOKENS),
        ("top_logprobs", MOST_TOP_LOGPROBS),
    ]:
        require_int(name, merged.get(name, 0), 0, limit)
    require_int("thinking_token_budget", given.get("thinking_token_budget", 0), 0)
    if given.get("reasoning_effort", "none") not in EFFORTS:
        raise JaxModelsError(unknown("The reasoning_effort", given["reasoning_effort"], EFFORTS))
    require_seed(merged.get("seed", 0))
    for name in _PENALTIES:
        if not is_number(merged.get(name, 0), -2, 2):
            raise JaxModelsError(f"{name} must be from -2 to 2, not {merged[name]!r}.")
    for name in ("do_sample", "prompt_logprobs", "continue_final_message"):
        if not isinstance(merged.get(name, False), bool):
            raise JaxModelsError(f"{name} must be True or False, not {merged[name]!r}.")
    for name in ("adapter", "tool_choice"):
        if not isinstance(given.get(name, ""), str):
            raise JaxModelsError(f"{name} must be a name, not {given[name]!r:.60}.")
    if not isinstance(given.get("json_schema", {}), Mapping):
        raise JaxModelsError(f"json_schema must be a dict, not {given['json_schema']!r:.60}.")


def _sampling(given: OptionValues, merged: OptionValues) -> Sampling:
    """A checkpoint's temperature and cuts apply only if it, or the caller, asks for sampling."""
    asked = [name for name in _ONLY_WHEN_SAMPLING if name in given]
    if given.get("do_sample") is False and asked and given.get("temperature") != 0:
        raise JaxModelsError(f"do_sample=False would ignore {' and '.join(asked)}. Drop one.")

    values = {name: merged[name] for name in SAMPLING_OPTIONS if name in merged}
    values.setdefault("temperature", 1.0)
    is_asked_for = bool(asked) or merged.get("do_sample", False)
    if not is_asked_for or values["temperature"] == 0:
        for name in _ONLY_WHEN_SAMPLING:
            values.pop(name, None)
    if merged.get("top_logprobs"):
        values["logprobs"] = True
    return Sampling(**values)


def _logit_bias(value: OptionValue) -> dict[int, float]:
    is_valid = isinstance(value, Mapping) and all(
        is_int(id, 0) and is_number(bias, -100, 100) for id, bias in value.items()
    )
    if not is_valid:
        raise JaxModelsError(
            f"logit_bias must map token ids to numbers from -100 to 100, not {value!r:.60}."
        )
    if len(value) > MOST_BIASES:
        raise JaxModelsError(f"logit_bias has {len(value):,} ids, and the limit is {MOST_BIASES}.")
    return {int(id): float(bias) for id, bias in value.items()}


def _stop_strings(value: OptionValue) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise JaxModelsError(f"stop_strings must be non-empty strings, not {stops!r}.")
    return stops
