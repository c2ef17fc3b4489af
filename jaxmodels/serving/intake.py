"""From a request's body to work that the engine can't refuse. This runs beside the engine."""

import json
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxmodels.errors import JaxModelsError, require_utf8
from jaxmodels.inference.grammar import token_trie
from jaxmodels.inference.options import Options, TooLong
from jaxmodels.inference.requests import Request, Requests
from jaxmodels.serving.errors import ApiError, blaming, schema_field
from jaxmodels.serving.messages import checked_messages
from jaxmodels.serving.protocol import ChatBody, CompletionBody, GenerationBody

_CHARACTERS_PER_TOKEN = 32  # far above any real text's. One with more is refused untokenized
_SAME_NAMES = {
    *("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    "prompt_lookup_num_tokens",
}


def require_short(texts: Collection[str], max_length: int) -> None:
    """Tokenizing megabytes would take seconds."""
    if (size := sum(map(len, texts))) > _CHARACTERS_PER_TOKEN * max_length:
        raise TooLong(f"It has {size:,} characters, and the limit is {max_length:,} tokens.")


class Intake:
    """Each method gives a request for each choice of the reply, in order."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self.tokenizer = requests, requests.tokenizer

    @cached_property
    def spell(self) -> Callable[[int], bytes]:
        """From a token's id to its bytes."""
        trie = token_trie(self.tokenizer, self._requests.model.config.vocab_size)
        return lambda id: trie.decode_bytes([id])

    def chat(self, body: ChatBody, adapter: str | None) -> list[Request]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("It needs logprobs to be true.", "top_logprobs")
        if any(name.endswith("_token") for name in body.chat_template_kwargs):
            raise ApiError("Special tokens can't be changed.", "chat_template_kwargs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("It differs from max_completion_tokens.", "max_tokens")
        names = [tool.function.name for tool in body.tools]
        choice = (
            body.tool_choice
            if isinstance(body.tool_choice, str)
            else body.tool_choice.function.name
        )
        if choice not in ("auto", "none", *names) and not (names and choice == "required"):
            raise ApiError("It asks for a tool that isn't in tools.", "tool_choice")
        if not isinstance(body.tool_choice, str) and choice in ("auto", "none", "required"):
            raise ApiError(
                f"A tool called {choice!r} can't be asked for. Rename it.", "tool_choice"
            )
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        limit = body.max_completion_tokens or body.max_tokens
        options = self._options(
            body,
            adapter,
            max_new_tokens=limit,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
            tools=tools,
            tool_choice=choice,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=False,
        )
        # With no limit, a reply may run to the end of the context.
        options = replace(options, default_new_tokens=self._requests.max_length)
        with blaming("messages"):
            messages = checked_messages(body.messages)
            rest = [messages, tools, body.chat_template_kwargs]
            text = json.dumps(rest, ensure_ascii=False, default=lambda image: "")
            require_short([text], self._requests.max_length)
            request = self._requests.request("The conversation", messages, options)
        with blaming(schema_field(choice)):
            return self._choices([self._requests.constrained(request)], body.n)

    def completion(self, body: CompletionBody, adapter: str | None) -> list[Request]:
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
        prompts, requests = body.prompts, []
        for number, prompt in enumerate(prompts, 1):
            name = f"Prompt {number}" if len(prompts) > 1 else "The prompt"
            with blaming("prompt"):
                self._check_prompt(name, prompt)
                requests.append(self._requests.request(name, prompt, options))
        with blaming("response_format"):
            shared = self._requests.constrained(requests[0]).constraint
        return self._choices(
            [replace(r, continues=True, constraint=shared) for r in requests], body.n
        )

    def _check_prompt(self, name: str, prompt: Any) -> None:
        longest = self._requests.max_length
        if isinstance(prompt, str):
            require_short([prompt], longest)
        elif isinstance(prompt, list) and len(prompt) > longest:
            raise TooLong(f"{name} has {len(prompt):,} tokens, and the limit is {longest:,}.")
        elif not (
            isinstance(prompt, list) and all(type(id) is int and 0 <= id < 2**31 for id in prompt)
        ):
            raise JaxModelsError(f"{name} must be a text or a list of token ids.")

    def _options(self, body: GenerationBody, adapter: str | None, **own: Any) -> Options:
        if body.stream_options is not None and not body.stream:
            raise ApiError("They need stream to be true.", "stream_options")
        model, form = self._requests.model, body.response_format
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError('A json_schema goes with the type "json_schema".', "response_format")
        schemas = {"json_object": {"type": "object"}, "text": None}
        temperature = model.generation_config.get("temperature", 1.0)  # OpenAI's default
        given = body.model_dump(include=_SAME_NAMES) | own
        given |= {
            "temperature": temperature if body.temperature is None else body.temperature,
            "top_k": body.top_k and max(body.top_k, 0),
            "min_new_tokens": body.min_tokens,
            "eos_token_id": [] if body.ignore_eos else None,
            "stop_strings": body.stop,
            "seed": None if body.seed is None else body.seed % 2**32,
            "json_schema": form.json_schema.definition if form.json_schema else schemas[form.type],
            "adapter": adapter,
        }
        if given["logprobs"]:
            with blaming("logprobs"):
                self.spell(0)
        with blaming("stop"):  # the body's own types have settled the others
            require_utf8("It", "".join(body.stop))
            return self._requests.options(given, secrets.randbits(32))

    def _choices(self, requests: list[Request], count: int) -> list[Request]:
        repeated = (request for request in requests for _ in range(count))
        return [replace(request, place=place) for place, request in enumerate(repeated)]
