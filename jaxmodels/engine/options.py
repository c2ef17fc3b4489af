"""The options of one request: the caller's, over the checkpoint's, over the library's defaults.

`Options.resolve` merges and checks them. To add an option, give it a name in `OPTIONS`, a check in
`_check_values` and a field in `Options`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from jaxmodels.engine.sampling import SAMPLING_OPTIONS, Sampling
from jaxmodels.engine.token_rules import TokenRules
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
MOST_BEAMS = 16  # every decode step has room for this many rows
_MAX_LOOKUP_TOKENS = 1024

_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_NOT_WITH_BEAMS = ("stop_strings", "top_logprobs", "prompt_logprobs", "prompt_lookup_num_tokens")
TOKEN_LISTS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
)


class Beams(NamedTuple):
    """The options of these names. With one beam, there is no search."""

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


OPTIONS = (
    "max_new_tokens",
    "max_length",
    "min_length",
    *Beams._fields,
    "no_repeat_ngram_size",
    *TOKEN_LISTS,
    "decoder_input_ids",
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
    beams: Beams
    rules: TokenRules
    decoder_input_ids: tuple[int, ...]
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
    max_length: int | None  # the caller's, of the prompt and the answer together
    min_length: int  # likewise. It is 0 where `min_new_tokens` takes its place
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
        # A method that the caller asks for replaces the checkpoint's.
        if given.get("num_beams", 1) > 1 and "do_sample" not in given:
            merged["do_sample"] = False
        sampling = _sampling(given, merged)
        if "num_beams" not in given and _asks_to_sample(given):
            merged["num_beams"] = 1
        has_minimum = "min_new_tokens" in (given if "min_length" in given else merged)
        return cls(
            sampling=replace(sampling, min_new_tokens=0) if not has_minimum else sampling,
            beams=_beams(merged, sampling),
            rules=TokenRules(
                no_repeat_ngram_size=merged.get("no_repeat_ngram_size", 0),
                suppress_tokens=_token_ids("suppress_tokens", merged),
                begin_suppress_tokens=_token_ids("begin_suppress_tokens", merged),
                forced_bos_token_id=_token_ids("forced_bos_token_id", merged),
                forced_eos_token_id=_token_ids("forced_eos_token_id", merged),
            ),
            decoder_input_ids=_token_ids("decoder_input_ids", given),
            max_length=given.get("max_length"),
            min_length=0 if has_minimum else merged.get("min_length", 0),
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

    def require_beams_for(self, given: OptionValues) -> None:
        ignored = [name for name in Beams._fields[1:] if given.get(name) is not None]
        if ignored and self.beams.num_beams == 1:
            raise JaxModelsError(f"Without num_beams, {' and '.join(ignored)} would be ignored.")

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

    def after_prompt(self, length: int) -> "Options":
        """With `max_length` and `min_length` as numbers of new tokens."""
        options = self
        if self.min_length:
            minimum = max(self.min_length - length, 0)
            options = replace(options, sampling=replace(self.sampling, min_new_tokens=minimum))
        if self.max_length is None:
            return options
        if self.max_length <= length:
            raise TooLong(
                f"max_length counts the prompt's {length} tokens too, so {self.max_length} leaves "
                "no room for an answer. Pass max_new_tokens instead."
            )
        return replace(options, max_new_tokens=self.max_length - length)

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
    if "max_new_tokens" in given and "max_length" in given:
        raise JaxModelsError("Pass max_new_tokens or max_length, but not both.")
    for name in ("min_length", "no_repeat_ngram_size"):
        require_int(name, merged.get(name, 0), 0)
    require_int("num_beams", merged.get("num_beams", 1), 1, MOST_BEAMS)
    if not is_number(merged.get("length_penalty", 1), -10, 10):
        raise JaxModelsError(
            f"length_penalty must be from -10 to 10, not {merged['length_penalty']!r}."
        )
    stopping = merged.get("early_stopping", False)
    if not (isinstance(stopping, bool) or stopping == "never"):
        raise JaxModelsError(f'early_stopping must be True, False or "never", not {stopping!r}.')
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


def _asks_to_sample(given: OptionValues) -> bool:
    is_asked_for = given.get("do_sample") or any(name in given for name in _ONLY_WHEN_SAMPLING)
    return bool(is_asked_for) and given.get("temperature") != 0


def _beams(merged: OptionValues, sampling: Sampling) -> Beams:
    beams = Beams(**{name: merged[name] for name in Beams._fields if name in merged})
    if beams.num_beams == 1:
        return beams
    obstacles = [name for name in _NOT_WITH_BEAMS if merged.get(name)]
    if sampling.temperature > 0:
        obstacles.insert(0, "sampling")
    if obstacles:
        raise JaxModelsError(
            f"Beam search (num_beams={beams.num_beams}) can't be combined with "
            f"{' or '.join(obstacles)}. Drop that, or pass num_beams=1."
        )
    return beams


def _token_ids(name: str, values: OptionValues) -> tuple[int, ...]:
    value = values.get(name, ())
    value = value.tolist() if hasattr(value, "tolist") else value
    ids = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(is_int(id, 0) for id in ids):
        raise JaxModelsError(f"{name} must be a token id or a list of them, not {value!r:.60}.")
    return tuple(map(int, ids))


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
