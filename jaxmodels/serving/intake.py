"""From a request's body to work that the engine can't refuse.

`Intake.requests` checks the options, renders and tokenizes the prompts, and compiles the grammar.
All of that runs beside the engine, on the event loop's threads or in a sandbox, so a slow or bad
request holds up no other.
"""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxmodels.audio import Audio
from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.constraint import Constraint, vocabulary_of
from jaxmodels.engine.grammar.replies import grammar_for, has_grammar
from jaxmodels.engine.options import MOST_BIASES, Options, TooLong
from jaxmodels.engine.prompts import IMAGE, text_ids
from jaxmodels.engine.requests import Request, RequestBuilder
from jaxmodels.errors import JaxModelsError, Json, require_utf8
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.speech import SpeechModel
from jaxmodels.modeling.vision import chats_with_images
from jaxmodels.serving.errors import ApiError, blaming, schema_field
from jaxmodels.serving.grammars import Grammars
from jaxmodels.serving.logprobs import Spell
from jaxmodels.serving.messages import checked_messages, picture_parts
from jaxmodels.serving.pictures import Pictures
from jaxmodels.serving.protocol import (
    CappedChatBody,
    ChatBody,
    CompletionBody,
    GenerationBody,
    ResponseFormat,
)
from jaxmodels.serving.sounds import Sounds
from jaxmodels.text.conversation import Message
from jaxmodels.text.special_tokens import SpecialTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_CHARACTERS_PER_TOKEN = 32  # far above any real text's. One with more is refused untokenized
_MAX_STOP_CHARACTERS = 2000  # the engine's thread looks for their beginnings after every token
# The fields of a body that are options of the engine as they are.
_SAME_NAMES = {
    *("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    "prompt_lookup_num_tokens",
    "num_beams",
}


def require_short(texts: Collection[str], max_length: int) -> None:
    """Refuse texts that can't fit, without the seconds that tokenizing megabytes would take."""
    size = sum(map(len, texts))
    if size > _MAX_CHARACTERS_PER_TOKEN * max_length:
        raise TooLong(f"It has {size:,} characters, and the limit is {max_length:,} tokens.")


def checked_ids(name: str, ids: object, vocab_size: int, max_length: int) -> list[int]:
    if isinstance(ids, list) and len(ids) > max_length:
        raise TooLong(f"{name} has {len(ids):,} tokens, and the limit is {max_length:,}.")
    if not isinstance(ids, list) or any(type(id) is not int for id in ids):
        raise JaxModelsError(f"{name} must be a string or a list of token ids.")
    if not all(0 <= id < vocab_size for id in ids):
        raise JaxModelsError(f"{name} has an id that isn't from 0 to {vocab_size - 1:,}.")
    return ids


def prepare_for_serving(tokenizer: "PreTrainedTokenizerBase", *, chats: bool) -> None:
    tokenizer.split_special_tokens = False  # those of a raw prompt count, unlike a message's
    tokenizer.encode("")  # its first call changes its settings, which threads can't do safely
    if chats:
        SpecialTokens(tokenizer).warm_up()


class Intake:
    """For an engine that runs `batch_size` sequences. It owns the sandboxes, until `close`."""

    def __init__(self, builder: RequestBuilder, batch_size: int) -> None:
        self.max_length = builder.max_length
        self.builder = builder
        self.reads_a_source = isinstance(builder.model, Seq2SeqLM)
        self._vocab_size = builder.model.config.vocab_size
        # Most of the cores, and some of the event loop's threads, are left for the other work.
        cores = os.cpu_count() or 1
        cpu_turns = asyncio.Semaphore(min(max(cores // 4, 2), 8))
        self._pictures = Pictures(cpu_turns) if chats_with_images(builder.model) else None
        self._sounds = Sounds(cpu_turns) if isinstance(builder.model, SpeechModel) else None
        vocabularies = {
            adapter: vocabulary_of(self.tokenizer_for(adapter), self._vocab_size)
            for adapter in (None, *builder.adapters)
        }
        # Two more than can run, so that the next ones are compiled by the time there is room.
        self._grammars = Grammars(vocabularies, batch_size + 2, cpu_turns)

    def close(self) -> None:
        self._grammars.close()
        if self._pictures is not None:
            self._pictures.close()
        if self._sounds is not None:
            self._sounds.close()

    async def sound(self, data: bytes) -> Audio:
        """For a speech model: an uploaded file, which is known to decode."""
        assert self._sounds is not None
        with blaming("file"):
            return await self._sounds.checked(data)

    def tokenizer_for(self, adapter: str | None) -> "PreTrainedTokenizerBase":
        return self.builder.tokenizer_for(adapter)

    def prepare_for(self, name: str, adapter: OfferedAdapter) -> None:
        """Refuse an adapter that is to be loaded, or get ready for its requests."""
        builder = self.builder
        trial = RequestBuilder(builder.model, builder.tokenizer, {name: adapter})
        trial.check_defaults()
        tokenizer = trial.tokenizer_for(name)
        if tokenizer is not builder.tokenizer:
            prepare_for_serving(tokenizer, chats=True)
        self._grammars.add_name(name, vocabulary_of(tokenizer, self._vocab_size))

    def speller(self, adapter: str | None) -> Spell:
        return self._grammars.token_bytes(adapter).__getitem__

    @asynccontextmanager
    async def requests(
        self, body: ChatBody | CompletionBody, adapter: str | None, cache_salt: bytes
    ) -> AsyncIterator[list[Request]]:
        """A request for each choice, in order. Their grammar lasts as long as the block."""
        if isinstance(body, ChatBody):
            prompts = [await self._chat_request(body, adapter)]
        else:
            prompts = await asyncio.to_thread(self._completion_requests, body, adapter)
        if body.n > 1 and prompts[0].options.beams.num_beams > 1:
            raise ApiError(
                "Every beam search would give the same. Sample, with a temperature.", "n"
            )
        async with AsyncExitStack() as stack:
            constraint = await self._constraint(prompts[0], stack)
            choices = (request for request in prompts for _ in range(body.n))
            yield [
                replace(request, constraint=constraint, place=place, cache_salt=cache_salt)
                for place, request in enumerate(choices)
            ]

    async def chat_tokens(self, body: ChatBody, adapter: str | None) -> list[int]:
        """The prompt that this body would be answered after."""
        options, messages = await self._chat(body, adapter)
        with blaming("messages"):
            tokenize = self.builder.tokenized
            prompt = await asyncio.to_thread(tokenize, "The conversation", messages, options)
        config = self.builder.model.config
        return [config.image_token_id if id == IMAGE else id for id in prompt.ids]

    async def _constraint(self, request: Request, stack: AsyncExitStack) -> Constraint | None:
        options = request.options
        if not has_grammar(options, request.prompt.chat):
            return None
        with blaming(schema_field(options)):
            tokenizer = self.tokenizer_for(options.adapter)
            grammar = await asyncio.to_thread(grammar_for, tokenizer, request.prompt.chat, options)
            assert grammar is not None
            compiled = self._grammars.compiled(grammar, options.adapter)
            matcher = await stack.enter_async_context(compiled)
            return Constraint(grammar, self._vocab_size, matcher)

    async def _chat_request(self, body: ChatBody, adapter: str | None) -> Request:
        options, messages = await self._chat(body, adapter)
        with blaming("messages"):
            name = "The conversation"
            return await asyncio.to_thread(self.builder.request, name, messages, options)

    async def _chat(self, body: ChatBody, adapter: str | None) -> tuple[Options, list[Message]]:
        if not self.tokenizer_for(adapter).chat_template:
            raise ApiError("It has no chat template. Send a prompt to /v1/completions.", "model")
        options, messages = await asyncio.to_thread(self._checked_chat, body, adapter)
        with blaming("messages"):
            await self._check_pictures(messages)
        return options, messages

    async def _check_pictures(self, messages: list[Message]) -> None:
        """Replace each picture's bytes with a file that is known to decode."""
        parts = picture_parts(messages)
        if not parts:
            return
        if self._pictures is None:
            raise JaxModelsError("This model takes no pictures.")
        images = await self._pictures.checked([part["image"] for part in parts])
        for part, image in zip(parts, images, strict=True):
            part["image"] = image

    def _checked_chat(self, body: ChatBody, adapter: str | None) -> tuple[Options, list[Message]]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("It needs logprobs to be true.", "top_logprobs")
        if any(name.endswith("_token") for name in body.chat_template_kwargs):
            raise ApiError("Special tokens can't be changed.", "chat_template_kwargs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("It differs from max_completion_tokens.", "max_tokens")
        if body.add_generation_prompt is body.continue_final_message:
            raise ApiError(
                "It must be the opposite of continue_final_message.", "add_generation_prompt"
            )
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        options = self._options(
            body,
            adapter,
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
            tools=tools,
            tool_choice=_tool_choice(body),
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            reasoning_effort=body.reasoning_effort,
            thinking_token_budget=body.thinking_token_budget,
        )
        if isinstance(body, CappedChatBody):  # a default gives way to the context
            options = replace(options, max_new_tokens=None, default_new_tokens=body.max_tokens)
        if options.default_new_tokens is None:  # a reply may then run to the end of the context
            options = replace(options, default_new_tokens=self.builder.max_length)
        with blaming("messages"):
            messages = checked_messages(body.messages)
            template_inputs = [messages, tools, body.chat_template_kwargs]
            text = json.dumps(template_inputs, ensure_ascii=False, default=lambda picture: "")
            require_short([text], self.builder.max_length)
        return options, messages

    def _completion_requests(self, body: CompletionBody, adapter: str | None) -> list[Request]:
        if body.echo and self.reads_a_source:
            raise ApiError("An encoder-decoder's answer doesn't follow its prompt.", "echo")
        scores_prompt = body.echo and body.logprobs is not None
        if scores_prompt and body.stream:
            raise ApiError("It can't go with both logprobs and stream.", "echo")
        options = self._options(
            body,
            adapter,
            max_new_tokens=max(body.max_tokens, 1),  # the reply drops one that wasn't asked for
            logprobs=body.logprobs is not None,
            top_logprobs=body.logprobs,
            prompt_logprobs=scores_prompt,
        )
        prompts = body.prompts
        requests = []
        for number, prompt in enumerate(prompts, 1):
            name = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
            with blaming("prompt"):
                ids = self._prompt_ids(name, prompt, adapter)
                request = self.builder.request(name, ids, options)
            requests.append(replace(request, continues=not self.reads_a_source))
        return requests

    def _prompt_ids(self, name: str, prompt: object, adapter: str | None) -> list[int] | str:
        """A text is tokenized here, since the library would look for a file of that name."""
        max_length = self.builder.max_length
        if isinstance(prompt, str):
            require_short([prompt], max_length)
            if self.reads_a_source:  # which is never taken for a file
                return prompt
            return text_ids(name, prompt, self.tokenizer_for(adapter))
        return checked_ids(name, prompt, self._vocab_size, max_length)

    def _options(self, body: GenerationBody, adapter: str | None, **route_options: Json) -> Options:
        """What the client leaves out stays None, so that the checkpoint's setting holds."""
        if body.stream_options is not None and not body.stream:
            raise ApiError("They need stream to be true.", "stream_options")
        given = body.model_dump(include=_SAME_NAMES) | route_options
        given |= {
            "temperature": self._temperature(body, adapter),
            "top_k": 0 if body.top_k == -1 else body.top_k,  # either turns it off
            "min_new_tokens": body.min_tokens,
            "eos_token_id": [] if body.ignore_eos else None,
            "stop_strings": body.stop,
            "seed": None if body.seed is None else body.seed % 2**32,
            "json_schema": _json_schema(body.response_format),
            "adapter": adapter,
        }
        if body.logit_bias:
            with blaming("logit_bias"):
                ids = checked_ids(
                    "It", list(map(int, body.logit_bias)), self._vocab_size, MOST_BIASES
                )
            given["logit_bias"] = dict(zip(ids, body.logit_bias.values(), strict=True))
        if given["logprobs"]:
            with blaming("logprobs"):
                self.speller(adapter)  # which raises if the reply couldn't spell its tokens
        with blaming("stop"):
            _check_stop_strings(body.stop or [])
        # The body's types have already settled every other option.
        with blaming("stop" if body.stop else "num_beams"):
            return self.builder.options(given, secrets.randbits(32))

    def _temperature(self, body: GenerationBody, adapter: str | None) -> float:
        """As in OpenAI's API, a reply is sampled, unless the checkpoint says that it isn't.

        Encoder-decoders aren't by default, and neither are beams.
        """
        if body.temperature is not None:
            return body.temperature
        defaults = self.builder.defaults(adapter)
        asks_to_sample = (body.top_p, body.top_k, body.min_p) != (None, None, None)
        has_beams = (body.num_beams or defaults.get("num_beams", 1)) > 1
        samples = defaults.get("do_sample", not self.reads_a_source) and not has_beams
        if not samples and not asks_to_sample:
            return 0.0
        return defaults.get("temperature", 1.0)


def _json_schema(response_format: ResponseFormat) -> Json:
    """The schema that the reply must follow, or None for free text."""
    if (response_format.type == "json_schema") != (response_format.json_schema is not None):
        raise ApiError('A json_schema goes with the type "json_schema".', "response_format")
    if response_format.json_schema is not None:
        return response_format.json_schema.definition
    return {"type": "object"} if response_format.type == "json_object" else None


def _check_stop_strings(stop_strings: list[str]) -> None:
    joined = "".join(stop_strings)
    require_utf8("It", joined)
    if len(joined) > _MAX_STOP_CHARACTERS:
        raise JaxModelsError(
            f"It has {len(joined):,} characters, and the limit is {_MAX_STOP_CHARACTERS:,}."
        )


def _tool_choice(body: ChatBody) -> str:
    """As the engine takes it: "auto", "none", "required", or a tool's name."""
    names = [tool.function.name for tool in body.tools]
    if isinstance(body.tool_choice, str):
        if body.tool_choice == "required" and not names:
            raise ApiError("It asks for a tool, and there are no tools.", "tool_choice")
        return body.tool_choice
    name = body.tool_choice.function.name
    if name in ("auto", "none", "required"):
        raise ApiError(f"A tool called {name!r} can't be asked for. Rename it.", "tool_choice")
    if name not in names:
        raise ApiError("It asks for a tool that isn't in tools.", "tool_choice")
    return name
