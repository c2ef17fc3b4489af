"""The replies of /v1/messages: a list of content blocks, or the events that build it."""

import hashlib

from pydantic_core import from_json

from jaxmodels.engine.completion import Update
from jaxmodels.errors import JsonObject
from jaxmodels.serving.apis.anthropic_body import MessagesBody
from jaxmodels.serving.apis.blocks import Block, Blocks, Change
from jaxmodels.serving.apis.reply import Event, Generation, Reply
from jaxmodels.serving.errors import ApiError

# By the kind of block: the type of a delta, and its field for the text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(Reply):
    id_prefix = "msg_"

    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        super().__init__(generation)
        self._body = body
        self._blocks = Blocks(parallel_calls=not body.tool_choice.disable_parallel_tool_use)
        self._has_begun = False

    def whole(self) -> JsonObject:
        content = [_whole_block(block) for block in self._blocks.all]
        return self._message() | {"content": content} | self._stop()

    def end(self) -> list[Event]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Event]:
        return [error.anthropic_body]

    def _events(self, index: int, update: Update) -> list[Event]:
        changes = self._blocks.add(update)
        if not self._body.stream:
            return []
        events: list[Event] = []
        if not self._has_begun:
            self._has_begun = True
            events.append({"type": "message_start", "message": self._message()})
        for change in changes:
            events += _events_of(change)
        return events

    def _message(self) -> JsonObject:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        blank: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None}
        return header | blank | {"usage": self._usage()}

    def _stop(self) -> JsonObject:
        """A broken call's input lacks something, so the client is never told to run it."""
        completion = self.completions[0]
        if completion.finish_reason == "length":
            is_at_cap = len(completion.token_ids) == self._body.max_tokens
            reason = "max_tokens" if is_at_cap else "model_context_window_exceeded"
            return {"stop_reason": reason, "stop_sequence": None}
        if self._blocks.has_only_whole_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = "end_turn" if completion.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": completion.stop_string}

    def _usage(self) -> JsonObject:
        """In this API, the tokens that were read from the cache aren't among the input's."""
        usage = self.usage()
        cached = usage.cached_tokens if usage.cached_tokens and self._body.asks_for_caching else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _events_of(change: Change) -> list[Event]:
    what, block, text = change

    def event(kind: str, **fields: JsonObject) -> Event:
        return {"type": f"content_block_{kind}", "index": block.index, **fields}

    if what == "open":
        return [event("start", content_block=_empty_block(block))]
    if what == "grow":
        kind, field = _DELTAS[block.kind]
        return [event("delta", delta={"type": kind, field: text})]
    if block.kind != "reasoning":
        return [event("stop")]
    signature = {"type": "signature_delta", "signature": _signature(block)}
    return [event("delta", delta=signature), event("stop")]


def _empty_block(block: Block) -> JsonObject:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_block(block: Block) -> JsonObject:
    empty = _empty_block(block)
    if block.kind == "call":  # a broken one has what the client would have read from a stream
        return empty | {"input": from_json(block.text, allow_partial=True)}
    if block.kind == "reasoning":
        return empty | {"thinking": block.text, "signature": _signature(block)}
    return empty | {"text": block.text}


def _signature(block: Block) -> str:
    """Nothing checks it, but some clients drop a thought that has none."""
    return hashlib.sha256(block.text.encode()).hexdigest()
