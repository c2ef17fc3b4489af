"""Checking prompts and options against a model. This needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.defaults import default_options, generation_settings, require_supported
from jaxmodels.engine.detokenizing import special_tokens
from jaxmodels.engine.grammar import Constraint, grammar_for
from jaxmodels.engine.options import Options
from jaxmodels.engine.prompts import Encoded, encode
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.decoder import context_length, require_language_head


@dataclass(frozen=True)
class Request:
    """Checked and tokenized, so that an engine can't refuse it. It can be sent to other hosts."""

    prompt: Encoded
    limit: int  # of new tokens
    options: Options
    continues: bool  # whether its text goes on from the prompt's
    constraint: Constraint | None = None
    place: int = 0  # among prompts that share a seed, each of which draws differently
    cache_salt: bytes = b""  # it shares cached prefixes only with requests that have the same


class Requests:
    """Makes them for one model, whose engine may have `adapters` and room for `cache_tokens`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        adapters: Mapping[str, OfferedAdapter] | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        require_language_head(model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")
        self.model, self.tokenizer, self.adapters = model, tokenizer, adapters or {}
        self._tokenizers = {
            name: None if tokenizer is None else adapter.tokenizer(tokenizer)
            for name, adapter in self.adapters.items()
        }
        self.max_length, self._bound = context_length(model), "the model's context"
        if cache_tokens is not None and cache_tokens < self.max_length:
            self.max_length, self._bound = cache_tokens, "the cache's capacity (cache_tokens)"

    def prepare(self, prompts: list[Any], given: Mapping[str, Any], seed: int = 0) -> list[Request]:
        """`seed` serves where neither the caller nor the checkpoint has one."""
        options, requests = self.options(given, seed), []
        for place, prompt in enumerate(prompts):
            name = f"Prompt {place + 1}" if len(prompts) > 1 else "The prompt"
            request = self.constrained(self.request(name, prompt, options))
            requests.append(replace(request, place=place))
        return requests

    def tokenizer_for(self, adapter: str | None) -> Any:
        """The one that writes the prompts and reads the replies of that adapter, or of the base."""
        return self.tokenizer if adapter is None else self._tokenizers[adapter]

    def defaults(self, adapter: str | None) -> dict[str, Any]:
        """The options of that adapter, or of the base, where a request doesn't say otherwise."""
        eos = getattr(self.tokenizer_for(adapter), "eos_token_id", None)
        return default_options(self._settings(adapter), self.model.config.vocab_size, eos)

    def check_defaults(self) -> None:
        """Refuse now what would fail every request that samples."""
        for adapter in (None, *self.adapters):
            self.options({"adapter": adapter}, seed=0)
            self._require_supported(adapter, is_sampling=True)

    def options(self, given: Mapping[str, Any], seed: int) -> Options:
        # Alone first, so that a fault below is the checkpoint's.
        adapter = Options.resolve(given, {}).adapter
        if adapter is not None and adapter not in self.adapters:
            raise JaxModelsError(
                unknown("The adapter", adapter, self.adapters)
                if self.adapters
                else f"There is no adapter {adapter!r}. Name it in adapters={{...}} first."
            )
        try:
            options = Options.resolve(given, {"seed": seed, **self.defaults(adapter)})
        except JaxModelsError as error:
            advice = "Correct generation_config.json, or pass the option yourself."
            raise JaxModelsError(
                "The checkpoint's defaults aren't valid:", error.problems, advice
            ) from None
        self._require_supported(adapter, is_sampling=options.sampling.temperature > 0)
        check_token_ids("eos_token_id", options.sampling.eos_token_id, self.model.config.vocab_size)
        if options.stop_strings and self.tokenizer is None:
            raise JaxModelsError("stop_strings are text, so the Generator needs a tokenizer.")
        special = special_tokens(self.tokenizer_for(adapter)) if options.stop_strings else {}
        for stop in options.stop_strings:
            if stop not in special and (inside := [token for token in special if token in stop]):
                raise JaxModelsError(
                    f"The stop string {stop!r} can never match, since the special token "
                    f"{inside[0]!r} is left out of the text. Stop at that token alone."
                )
        stop_ids = tuple(special[stop] for stop in options.stop_strings if stop in special)
        return replace(options, stop_ids=stop_ids)

    def request(self, name: str, prompt: Any, options: Options) -> Request:
        """It has yet to be `constrained`."""
        chat = dict(options.chat, tools=None) if options.tool_choice == "none" else options.chat
        encoded = encode(name, prompt, self.tokenizer_for(options.adapter), self.model, chat)
        if encoded.images and options.prompt_logprobs:
            raise JaxModelsError(f"{name} has an image, whose tokens have no prompt_logprobs.")
        limit = options.limit(name, len(encoded.ids), self.max_length, self._bound)
        if encoded.chat is None:
            continues = isinstance(prompt, str) or bool(encoded.images)
        else:
            continues = encoded.chat.continued is not None
            turn_end = encoded.chat.turn_end
            if turn_end is not None and turn_end < self.model.config.vocab_size:
                options = options.ending_turn_at(turn_end)
        return Request(encoded, limit, options, continues)

    def constrained(self, request: Request) -> Request:
        """With the grammar that its `json_schema` or `tool_choice` asks for, if any."""
        tokenizer = self.tokenizer_for(request.options.adapter)
        if (grammar := grammar_for(tokenizer, request.prompt.chat, request.options)) is None:
            return request
        constraint = Constraint(grammar, self.model.config.vocab_size)
        constraint.compile(tokenizer)
        return replace(request, constraint=constraint)

    def _require_supported(self, adapter: str | None, *, is_sampling: bool) -> None:
        source = self._source_of_settings(adapter)
        require_supported(self._settings(adapter), is_sampling=is_sampling, adapter=source)

    def _settings(self, adapter: str | None) -> dict[str, Any]:
        source = self._source_of_settings(adapter)
        owner = self.model if source is None else self.adapters[source]
        return generation_settings(self.model.config, owner.generation_config or {})

    def _source_of_settings(self, adapter: str | None) -> str | None:
        """An adapter's generation config replaces its base's, as when it is loaded alone."""
        if adapter is None or self.adapters[adapter].generation_config is None:
            return None
        return adapter
