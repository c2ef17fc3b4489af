"""Checking prompts and options against a model. This needs no weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.inference.grammar import Constraint, grammar_for
from jaxmodels.inference.options import Options, checkpoint_defaults
from jaxmodels.inference.prompts import Encoded, encode
from jaxmodels.models.checks import check_token_ids
from jaxmodels.models.decoder import context_length, require_language_head


@dataclass(frozen=True)
class Request:
    """Checked and tokenized, so that an engine can't refuse it. It can be sent to other hosts."""

    prompt: Encoded
    limit: int  # of new tokens
    options: Options
    continues: bool  # whether its text goes on from the prompt's
    constraint: Constraint | None = None
    place: int = 0  # among prompts that share a seed, each of which draws differently


class Requests:
    """Makes them for one model, whose engine may have `adapters` and room for `cache_tokens`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        adapters: Collection[str] = (),
        cache_tokens: int | None = None,
    ) -> None:
        require_language_head(model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")
        self.model, self.tokenizer, self.adapters = model, tokenizer, adapters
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

    def options(self, given: Mapping[str, Any], seed: int) -> Options:
        defaults = checkpoint_defaults(self.model.config, self.model.generation_config)
        defaults.setdefault("seed", seed)
        Options.resolve(given, {})  # alone first, so that a fault below is the checkpoint's
        try:
            options = Options.resolve(given, defaults)
        except JaxModelsError as error:
            advice = "Correct generation_config.json, or pass the option yourself."
            raise JaxModelsError(
                "The checkpoint's defaults aren't valid:", error.problems, advice
            ) from None
        check_token_ids("eos_token_id", options.sampling.eos_token_id, self.model.config.vocab_size)
        if options.adapter is not None and options.adapter not in self.adapters:
            raise JaxModelsError(
                unknown("The adapter", options.adapter, self.adapters)
                if self.adapters
                else f"There is no adapter {options.adapter!r}. Name it in adapters={{...}} first."
            )
        if options.stop_strings and self.tokenizer is None:
            raise JaxModelsError("stop_strings are text, so the Generator needs a tokenizer.")
        special = _special_tokens(self.tokenizer) if options.stop_strings else {}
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
        encoded = encode(name, prompt, self.tokenizer, self.model, chat)
        if encoded.images and options.prompt_logprobs:
            raise JaxModelsError(f"{name} has an image, whose tokens have no prompt_logprobs.")
        limit = options.limit(name, len(encoded.ids), self.max_length, self._bound)
        if encoded.chat is None:
            continues = isinstance(prompt, str) or bool(encoded.images)
        else:
            continues = encoded.chat.continued is not None
        return Request(encoded, limit, options, continues)

    def constrained(self, request: Request) -> Request:
        """With the grammar that its `json_schema` or `tool_choice` asks for, if any."""
        if (grammar := grammar_for(self.tokenizer, request.prompt.chat, request.options)) is None:
            return request
        constraint = Constraint(grammar, self.model.config.vocab_size)
        constraint.compile(self.tokenizer)
        return replace(request, constraint=constraint)


def _special_tokens(tokenizer: Any) -> dict[str, int]:
    return {t.content: id for id, t in tokenizer.added_tokens_decoder.items() if t.special}
