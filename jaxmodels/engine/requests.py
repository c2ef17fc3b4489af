"""What was asked: a `Request`, and the builder that checks prompts and options against a model.

Building needs no weights, so a server does it beside the engine, and a command before it loads.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from jaxmodels.checkpoints.generation_config import generation_settings
from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.constraint import Constraint
from jaxmodels.engine.defaults import default_options, require_supported
from jaxmodels.engine.grammar.replies import grammar_for, has_grammar
from jaxmodels.engine.options import (
    MOST_TOP_LOGPROBS,
    TOKEN_LISTS,
    Options,
    OptionValue,
    OptionValues,
    TooLong,
)
from jaxmodels.engine.prompts import (
    EncoderInput,
    Prompt,
    TokenizedPrompt,
    tokenize_prompt,
    tokenize_source,
)
from jaxmodels.engine.row_options import RowOptions
from jaxmodels.errors import JaxModelsError, JsonObject, unknown
from jaxmodels.modeling.causal_lm import CausalLM, context_length, require_language_head
from jaxmodels.modeling.checks import check_token_ids
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.speech import SpeechModel
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.decoding import special_tokens
from jaxmodels.text.tokenizing import encode_after

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Request:
    """Checked and tokenized, so that an engine can't refuse it. It can be sent to other hosts."""

    prompt: TokenizedPrompt
    max_new_tokens: int
    options: Options
    continues: bool  # whether its text goes on from the prompt's
    constraint: Constraint | None = None
    place: int = 0  # among prompts that share a seed, each of which draws differently
    cache_salt: bytes = b""  # it shares cached prefixes only with requests that have the same
    thinking_budget: int | None = None  # after this many tokens, a thought is closed
    thought_closing_ids: tuple[int, ...] = ()  # with these
    has_tempered_logprobs: bool = False  # whether they are from after the temperature

    @cached_property
    def row_options(self) -> RowOptions:
        """What the sampler needs of it."""
        options = RowOptions.of(self.options, self.place, len(self.prompt.ids))
        return options._replace(tempers_logprobs=self.has_tempered_logprobs)


class RequestBuilder:
    """For one model, whose engine may have `adapters`, and room for only `cache_tokens`.

    `prepare` does everything. `options`, `request` and `constrained` are its three stages.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: "PreTrainedTokenizerBase | None",
        adapters: Mapping[str, OfferedAdapter] | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        require_language_head(model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")
        self.model = model
        self.tokenizer = tokenizer
        self.adapters: dict[str, OfferedAdapter] = {}
        self._adapter_tokenizers: dict[str, PreTrainedTokenizerBase | None] = {}
        for name, adapter in (adapters or {}).items():
            self.offer(name, adapter)
        self.max_length = context_length(model)
        self._cache_tokens = cache_tokens
        if cache_tokens is not None:
            self.max_length = min(self.max_length, cache_tokens)

    def offer(self, name: str, adapter: OfferedAdapter) -> None:
        tokenizer = self.tokenizer
        self._adapter_tokenizers[name] = None if tokenizer is None else adapter.tokenizer(tokenizer)
        self.adapters[name] = adapter

    def withdraw(self, name: str) -> None:
        self._require_adapter(name)
        del self.adapters[name], self._adapter_tokenizers[name]

    def prepare(self, prompts: list[Prompt], given: OptionValues, seed: int = 0) -> list[Request]:
        """`seed` serves where neither the caller nor the checkpoint has one."""
        options = self.options(given, seed)
        requests = []
        for place, prompt in enumerate(prompts):
            name = f"Prompt {place + 1}" if len(prompts) > 1 else "The prompt"
            request = self.constrained(self.request(name, prompt, options))
            requests.append(replace(request, place=place))
        return requests

    def options(self, given: OptionValues, seed: int) -> Options:
        """The `given` ones, over the defaults of the model or of the adapter that they name."""
        adapter = Options.resolve(given, {}).adapter  # so that any fault below is the checkpoint's
        self._require_adapter(adapter)
        try:
            options = Options.resolve(given, {"seed": seed, **self.defaults(adapter)})
        except JaxModelsError as error:
            advice = "Correct generation_config.json, or pass the option yourself."
            raise JaxModelsError(
                "The checkpoint's defaults aren't valid:", error.problems, advice
            ) from None
        options.require_beams_for(given)
        is_sampling, has_beams = options.sampling.temperature > 0, options.beams.num_beams > 1
        self._require_supported(adapter, is_sampling=is_sampling, has_beams=has_beams)
        for name in TOKEN_LISTS:
            check_token_ids(name, getattr(options.rules, name), self.model.config.vocab_size)
        check_token_ids("eos_token_id", options.sampling.eos_ids, self.model.config.vocab_size)
        check_token_ids("logit_bias", list(options.logit_bias), self.model.config.vocab_size)
        stop_ids = _stop_ids(options.stop_strings, self.tokenizer_for(adapter))
        return replace(options, stop_ids=stop_ids)

    def request(self, name: str, prompt: Prompt | EncoderInput, options: Options) -> Request:
        """It has yet to be `constrained`. `name` is what errors call the prompt."""
        request = self._request(name, prompt, options)
        if options.beams.num_beams > 1:
            self._require_searchable(request)
        return request

    def _request(self, name: str, prompt: Prompt | EncoderInput, options: Options) -> Request:
        tokenized = self.tokenized(name, prompt, options)
        if tokenized.images and options.prompt_logprobs:
            raise JaxModelsError(f"{name} has an image, whose tokens have no prompt_logprobs.")
        options = options.after_prompt(len(tokenized.ids))
        self._require_room(name, len(tokenized.ids), options.max_new_tokens or 1)
        max_new_tokens = options.new_tokens_after(len(tokenized.ids), self.max_length)
        beams = options.beams.num_beams
        if beams > 1 and options.max_new_tokens is None and self._cache_tokens is not None:
            room = (self._cache_tokens - len(tokenized.ids)) // beams
            max_new_tokens = min(max_new_tokens, max(room, 1))

        chat = tokenized.chat
        if chat is None:
            if options.thinking_token_budget is not None:
                raise JaxModelsError(f"{name} isn't a list of messages, so it has no thought.")
            continues = isinstance(prompt, str) or bool(tokenized.images)
            if tokenized.source is not None:
                continues = bool(options.decoder_input_ids)
            return Request(tokenized, max_new_tokens, options, continues)
        vocab_size = self.model.config.vocab_size
        options = options.ending_turn_at(id for id in chat.format.end_ids if id < vocab_size)
        request = Request(tokenized, max_new_tokens, options, continues=chat.continued is not None)
        return self._with_thinking_budget(request, chat)

    def tokenized(
        self, name: str, prompt: Prompt | EncoderInput, options: Options
    ) -> TokenizedPrompt:
        """As a request would have it, however long it is."""
        chat_options = dict(options.chat)
        if options.tool_choice == "none":
            chat_options["tools"] = None
        tokenizer = self.tokenizer_for(options.adapter)
        if isinstance(self.model, Seq2SeqLM):
            source = tokenize_source(name, prompt, tokenizer, self.model)
            return TokenizedPrompt(self._decoder_prompt(options), [], source=source)
        if options.decoder_input_ids:
            raise JaxModelsError("decoder_input_ids are for an encoder-decoder. Extend the prompt.")
        return tokenize_prompt(name, prompt, tokenizer, self.model, chat_options)

    def constrained(self, request: Request) -> Request:
        """With the grammar that its `json_schema` or `tool_choice` asks for, if any."""
        tokenizer = self.tokenizer_for(request.options.adapter)
        grammar = grammar_for(tokenizer, request.prompt.chat, request.options)
        if grammar is None or tokenizer is None:
            return request
        constraint = Constraint(grammar, self.model.config.vocab_size)
        constraint.compile(tokenizer)
        return replace(request, constraint=constraint)

    def tokenizer_for(self, adapter: str | None) -> "PreTrainedTokenizerBase | None":
        """The one that writes the prompts and reads the replies of that adapter, or of the base."""
        return self.tokenizer if adapter is None else self._adapter_tokenizers[adapter]

    def defaults(self, adapter: str | None) -> dict[str, OptionValue]:
        """The options of that adapter, or of the base, where a request doesn't say otherwise."""
        tokenizer_eos = getattr(self.tokenizer_for(adapter), "eos_token_id", None)
        return default_options(self.settings(adapter), self.model.config.vocab_size, tokenizer_eos)

    def check_defaults(self) -> None:
        """Refuse now what would fail every request that samples."""
        for adapter in (None, *self.adapters):
            self.options({"adapter": adapter}, seed=0)
            self._require_supported(adapter, is_sampling=True, has_beams=False)

    def _decoder_prompt(self, options: Options) -> list[int]:
        """What an encoder-decoder's answer follows."""
        if refused := [*options.chat, *["prompt_logprobs"] * options.prompt_logprobs]:
            raise JaxModelsError(f"{' and '.join(refused)} can't apply to an encoder's input.")
        start = self.settings(options.adapter).get("decoder_start_token_id")
        if start is None:
            start = self.model.config.decoder_start_token_id
        ids = list(options.decoder_input_ids)
        # A speech model's may come after the text of an earlier window.
        has_start = start in (ids if isinstance(self.model, SpeechModel) else ids[:1])
        ids = ids if has_start else [start, *ids]
        check_token_ids("decoder_input_ids", ids, self.model.config.vocab_size)
        return ids

    def _require_searchable(self, request: Request) -> None:
        beams, prompt_length = request.options.beams.num_beams, len(request.prompt.ids)
        if has_grammar(request.options, request.prompt.chat) or request.thinking_budget is not None:
            raise JaxModelsError(
                "Beam search can't follow a schema, a forced tool or a budget for thinking. Drop "
                "that, or pass num_beams=1."
            )
        # The sampler offers this many tokens for each beam, of which some may end it.
        if beams > (most := MOST_TOP_LOGPROBS - len(request.options.ending_ids)):
            raise JaxModelsError(f"With this many EOS tokens, num_beams can be at most {most}.")
        expiry = self.model.model.cache_expires_at
        if (
            expiry is not None
            and prompt_length <= expiry < prompt_length + request.max_new_tokens - 1
        ):
            raise TooLong(
                f"Past {expiry} tokens this model rotates all its keys anew, which beams can't do. "
                f"Ask for at most {expiry - prompt_length + 1} new tokens."
            )
        needed = prompt_length + beams * request.max_new_tokens
        if self._cache_tokens is not None and needed > self._cache_tokens:
            raise TooLong(
                f"{beams} beams may need {needed} tokens of cache, which has {self._cache_tokens}. "
                "Ask for fewer beams or fewer new tokens.",
                python_advice="An engine with more cache_tokens would have more room.",
            )

    def _with_thinking_budget(self, request: Request, chat: ChatPrompt) -> Request:
        """A budget that was asked for takes the place of the one that an effort comes to."""
        budget = request.options.thinking_token_budget
        if budget is None:
            budget = chat.thinking_budget
        tokenizer = self.tokenizer_for(request.options.adapter)
        if budget is None or tokenizer is None:
            return request
        encode = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=False)
        closing = encode_after(encode, "0", chat.format.spelled_thought.closing.rstrip()).ids
        return replace(request, thinking_budget=budget, thought_closing_ids=tuple(closing))

    def _require_adapter(self, adapter: str | None) -> None:
        if adapter is None or adapter in self.adapters:
            return
        if self.adapters:
            raise JaxModelsError(unknown("The adapter", adapter, self.adapters))
        raise JaxModelsError(f"There is no adapter {adapter!r}. Name it in adapters={{...}} first.")

    def _require_room(self, name: str, prompt_length: int, new_tokens: int) -> None:
        room = self.max_length - prompt_length
        if new_tokens <= room:
            return
        bound, python_advice = "the model's context", ""
        if self.max_length < context_length(self.model):
            bound = "the cache's capacity"
            python_advice = "An engine with more cache_tokens would have more room."
        fix = f"Ask for at most {room} new tokens, or shorten it." if room > 0 else "Shorten it."
        raise TooLong(
            f"{name} has {prompt_length} tokens, and {new_tokens} more would pass {bound} of "
            f"{self.max_length}. {fix}",
            python_advice=python_advice,
        )

    def _require_supported(
        self, adapter: str | None, *, is_sampling: bool, has_beams: bool
    ) -> None:
        source = self._source_of_settings(adapter)
        require_supported(
            self.settings(adapter), is_sampling=is_sampling, has_beams=has_beams, adapter=source
        )

    def settings(self, adapter: str | None) -> JsonObject:
        """The generation config of that adapter, or of the base."""
        source = self._source_of_settings(adapter)
        owner = self.model if source is None else self.adapters[source]
        return generation_settings(self.model.config, owner.generation_config or {})

    def _source_of_settings(self, adapter: str | None) -> str | None:
        """An adapter's generation config replaces its base's, as when it is loaded alone."""
        if adapter is None or self.adapters[adapter].generation_config is None:
            return None
        return adapter


def _stop_ids(
    stop_strings: tuple[str, ...], tokenizer: "PreTrainedTokenizerBase | None"
) -> dict[int, str]:
    """The text leaves special tokens out, so a stop string that is one must be matched by id."""
    if not stop_strings:
        return {}
    if tokenizer is None:
        raise JaxModelsError("stop_strings are text, so the Generator needs a tokenizer.")
    special = special_tokens(tokenizer)
    for stop in stop_strings:
        inside = [token for token in special if token in stop]
        if inside and stop not in special:
            raise JaxModelsError(
                f"The stop string {stop!r} can never match, since the special token "
                f"{inside[0]!r} is left out of the text. Stop at that token alone."
            )
    return {special[stop]: stop for stop in stop_strings if stop in special}
