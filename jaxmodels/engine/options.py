"""The options of one request: the caller's, over the checkpoint's, over ours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.engine.sampling import SAMPLING_OPTIONS, Sampling
from jaxmodels.errors import JaxModelsError, is_number, require_int, require_seed, unknown

DEFAULT_NEW_TOKENS = 256
_LOOKUP = "prompt_lookup_num_tokens"
MOST_TOP_LOGPROBS = 20
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
_PENALTIES = ("presence_penalty", "frequency_penalty")
OPTIONS = (
    *("max_new_tokens", "do_sample", *SAMPLING_OPTIONS, *_PENALTIES, "stop_strings", "seed"),
    *("top_logprobs", "prompt_logprobs", "json_schema", "adapter", _LOOKUP),
    *(*_CHAT_OPTIONS, "tool_choice"),
)
_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class TooLong(JaxModelsError):
    """A prompt, or the answer that was asked for, doesn't fit."""


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    stop_strings: tuple[str, ...]
    seed: int
    prompt_lookup_num_tokens: int
    max_new_tokens: int | None  # as the caller asked: a prompt that leaves less room is an error
    default_new_tokens: int | None
    default_length: int | None
    chat: Mapping[str, Any]  # the options that only a conversation takes
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    prompt_logprobs: bool
    json_schema: Mapping[str, Any] | None
    tool_choice: str  # "auto", "none", "required", or the name of a tool
    adapter: str | None
    has_default_eos: bool  # then a conversation's reply also ends where its template ends a turn
    stop_ids: tuple[int, ...] = ()  # the stop strings that are special tokens

    @classmethod
    def resolve(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Options":
        """An option that is None counts as not given."""
        if problems := [unknown("The option", n, OPTIONS) for n in given if n not in OPTIONS]:
            raise JaxModelsError("\n".join(problems))
        given = {name: value for name, value in given.items() if value is not None}
        merged = {"temperature": 1.0, **defaults, **given}
        for name in ("max_new_tokens", "max_length"):
            require_int(name, merged.get(name, 1), 1)
        require_int(_LOOKUP, merged.get(_LOOKUP, 0), 0, limit=1024)

        require_int("top_logprobs", top := merged.get("top_logprobs", 0), 0, MOST_TOP_LOGPROBS)
        merged["logprobs"] = True if top else merged.get("logprobs", False)
        for name in _PENALTIES:
            if not is_number(merged.get(name, 0), -2, 2):
                raise JaxModelsError(f"{name} must be from -2 to 2, not {merged[name]!r}.")
        for name in ("adapter", "tool_choice"):
            if not isinstance(given.get(name, ""), str):
                raise JaxModelsError(f"{name} must be a name, not {given[name]!r:.60}.")
        if not isinstance(schema := given.get("json_schema"), Mapping | None):
            raise JaxModelsError(f"json_schema must be a dict, not {schema!r:.60}.")

        for name in ("do_sample", "prompt_logprobs", "continue_final_message"):
            if not isinstance(merged.get(name, False), bool):
                raise JaxModelsError(f"{name} must be True or False, not {merged[name]!r}.")
        asked = [name for name in _ONLY_WHEN_SAMPLING if name in given]
        if given.get("do_sample") is False and asked and given.get("temperature") != 0:
            raise JaxModelsError(f"do_sample=False would ignore {' and '.join(asked)}. Drop one.")
        if not (merged.get("do_sample") or asked) or merged["temperature"] == 0:
            merged = {k: v for k, v in merged.items() if k not in _ONLY_WHEN_SAMPLING}

        stops = merged.get("stop_strings", ())
        stops = tuple(stops) if isinstance(stops, list | tuple) else (stops,)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise JaxModelsError(f"stop_strings must be non-empty strings, not {stops!r}.")
        require_seed(seed := merged.get("seed", 0))
        return cls(
            Sampling(**{name: merged[name] for name in SAMPLING_OPTIONS if name in merged}),
            stops,
            seed,
            merged.get(_LOOKUP, 0),
            given.get("max_new_tokens"),
            defaults.get("max_new_tokens"),
            defaults.get("max_length"),
            {name: given[name] for name in _CHAT_OPTIONS if name in given},
            presence_penalty=merged.get("presence_penalty", 0.0),
            frequency_penalty=merged.get("frequency_penalty", 0.0),
            top_logprobs=top,
            prompt_logprobs=merged.get("prompt_logprobs", False),
            json_schema=schema,
            tool_choice=given.get("tool_choice", "auto"),
            adapter=given.get("adapter"),
            has_default_eos="eos_token_id" not in given,
        )

    @property
    def ending_ids(self) -> list[int]:
        """The tokens that end a completion."""
        return [*self.sampling.eos_token_id, *self.stop_ids]

    def ending_turn_at(self, token: int) -> "Options":
        """With one more EOS, unless the caller has said which those are."""
        ends = self.sampling.eos_token_id
        if token in ends or not self.has_default_eos:
            return self
        return replace(self, sampling=replace(self.sampling, eos_token_id=(*ends, token)))

    def limit(self, name: str, prompt_length: int, context_length: int, what: str) -> int:
        """How many tokens may follow the prompt called `name`. `what` has that length."""
        room = context_length - prompt_length
        if (self.max_new_tokens or 1) > room:
            fix = f"Lower max_new_tokens to {room}, or shorten it." if room > 0 else "Shorten it."
            raise TooLong(
                f"{name} has {prompt_length} tokens, and {self.max_new_tokens or 1} more would "
                f"pass {what} of {context_length}. {fix}"
            )
        by_length = max((self.default_length or 0) - prompt_length, 0)
        usual = max(DEFAULT_NEW_TOKENS, self.sampling.min_new_tokens)
        return self.max_new_tokens or min(room, self.default_new_tokens or by_length or usual)
