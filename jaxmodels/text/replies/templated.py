"""Reading a reply by the tokenizer's `response_template`, with transformers' streaming parser."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import regex

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.text.conversation import REASONING_KEYS, Message, Tool, function_of, tool_call
from jaxmodels.text.replies.pieces import ReplyParser
from jaxmodels.text.replies.trimming import TrimmedText
from jaxmodels.text.tokenizing import encode_after

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Event = JsonObject  # a field's region has opened, grown or closed

_HEADER_TOKENS = 256
_CLOSING_TOKENS = 64


def response_template(tokenizer: "PreTrainedTokenizerBase") -> JsonObject | None:
    return getattr(tokenizer, "response_template", None)


def stated_thought_marks(tokenizer: "PreTrainedTokenizerBase") -> tuple[str, str] | None:
    """The opening and the closing that a response template gives a thought, if they are texts."""
    fields = (response_template(tokenizer) or {}).get("fields", {})
    for name in REASONING_KEYS:
        opening, closing = (fields.get(name, {}).get(key) for key in ("open", "close"))
        if isinstance(opening, str) and isinstance(closing, str):
            return opening, closing
    return None


class TemplateParser(ReplyParser):
    """Texts stream. A call comes whole, since transformers parses it only once it has closed."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompt_ids: list[int],
        end_ids: Iterable[int],
        tools: list[Tool] | None,
        start: Message | None = None,
    ) -> None:
        super().__init__(start)
        self._tokenizer = tokenizer
        self._end_ids = list(end_ids)
        self._ids: list[int] = []
        self._is_in_call = False
        self._specs: JsonObject = (response_template(tokenizer) or {}).get("fields", {})
        self._thought = TrimmedText(partial(self._emit, "reasoning"), drops_leading_space=True)
        self._content = TrimmedText(partial(self._emit, "content"), drops_leading_space=True)
        self._has_failed = False  # then the rest of the reply is content
        self._unparsed = ""  # the text since the last piece, for that case
        # The same for a field that doesn't stream, if the parser has held it back.
        self._region = ""
        if start is None:  # only the assistant's header matters, and a prompt may be very long
            prompt_ids = prompt_ids[-_HEADER_TOKENS:]
        try:
            self._parser = tokenizer.get_response_parser(
                prefix=prompt_ids, tools=tools, token_ids=True
            )
        except (AttributeError, TypeError):
            raise JaxModelsError(
                "This version of transformers can't parse tokens by the tokenizer's "
                "response_template. Upgrade it.",
                python_advice="Or set tokenizer.response_template to None.",
            ) from None
        except (ValueError, KeyError) as error:
            raise JaxModelsError(f"The response_template can't be used: {error}") from None
        for event in self._parser.initial_events:
            self._handle(event)
        self.take_pieces()  # they are the prompt's

    def add(self, token: int, text: str) -> None:
        self._add_ids([token], text)

    def add_text(self, text: str) -> None:
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        self._add_ids(encode_after(encode, "\n", text).ids, text)

    def finish(self, text: str = "") -> None:
        if self._is_in_call and not self._ends_a_call([]):
            # A call may close with the token that ends the turn, which no parser is given.
            self._add_ids([id for id in self._end_ids if self._ends_a_call([id])][:1], "")
        self._feed(self._last_events, text)
        if not self._strips("content"):
            self._content.finish()

    def _add_ids(self, ids: list[int], text: str) -> None:
        self._ids += ids
        self._feed(lambda: self._parser.feed(ids), text)

    def _ends_a_call(self, more_ids: list[int]) -> bool:
        """Whether the reply ends in a call's closing, with these after it."""
        spec = self._specs["tool_calls"]
        literals = [spec["close"]] if isinstance(spec.get("close"), str) else spec.get("close", ())
        closing = spec.get("close_pattern") or "|".join(map(regex.escape, literals))
        ending = self._tokenizer.decode(self._ids[-_CLOSING_TOKENS:] + more_ids)
        return regex.search(rf"(?:{closing})\s*\Z", ending, regex.DOTALL) is not None

    def _last_events(self) -> Iterator[Event]:
        """transformers would take a call that was cut off for one with fewer arguments."""
        _, events = self._parser.finalize()
        yield from events[:-1]
        for last in events[-1:]:
            is_json = self._specs[last["field"]].get("content") == "json"  # whole if it parses
            if last["field"] == "tool_calls" and not (is_json or self._ends_a_call([])):
                raise ValueError("the call has no closing")
            yield last

    def _feed(self, step: Callable[[], Iterable[Event]], text: str) -> None:
        if self._has_failed:
            self._content.add(text)
            return
        self._unparsed += text
        try:
            for event in step():
                self._handle(event)
        except (ValueError, KeyError, RecursionError):  # such as a call that isn't valid JSON
            self._has_failed = True
            self._content.add(self._unparsed or self._region)

    def _handle(self, event: Event) -> None:
        field = event["field"]
        is_thought = field in REASONING_KEYS
        spec = self._specs[field]
        is_plain_text = spec.get("content", "text") == "text" and "transform" not in spec
        text = self._thought if is_thought else self._content
        streams = is_plain_text and (is_thought or field == "content")

        if field == "tool_calls" and event["type"] != "region_chunk":
            self._is_in_call = event["type"] == "region_open"
        if event["type"] == "region_open":
            if is_thought:
                text.separate()
            if streams:
                text.drops_leading_space = self._strips(field)
        elif event["type"] == "region_chunk":
            if streams:
                text.add(event["text"])
                self._unparsed = self._unparsed.partition(event["text"])[2]
            else:
                self._region += event["text"]
        elif not streams:
            self._take_value(field, event["value"])
            self._unparsed = self._region = ""

    def _take_value(self, field: str, value: Json) -> None:
        if field in REASONING_KEYS:
            self._thought.add(str(value))
        elif field == "content":
            self._content.add(str(value))
        elif field == "tool_calls":
            self._take_calls(value if isinstance(value, list) else [value])
        elif self._specs[field].get("repeats"):
            self._fields = self._fields | {field: [*self._fields.get(field, ()), value]}
        else:
            self._fields = self._fields | {field: value}

    def _take_calls(self, values: list[Json]) -> None:
        calls = []
        for value in values:
            function = function_of(value) if isinstance(value, dict) else None
            if not isinstance(function, dict):
                raise ValueError("not a call")
            arguments = function.get("arguments", function.get("parameters"))
            call = tool_call(function.get("name"), arguments)["function"]
            text = json.dumps(call["arguments"], ensure_ascii=False, allow_nan=False)
            calls.append((call["name"], text, str(value.get("id") or "")))
        for name, text, id in calls:
            self._emit("call", name)
            self._emit("arguments", text)
            self._emit("call_end", id)

    def _strips(self, field: str) -> bool:
        return self._specs.get(field, {}).get("content_args", {}).get("strip", True)
