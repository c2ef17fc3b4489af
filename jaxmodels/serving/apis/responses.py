"""The replies of /v1/responses: a list of items, or the events that build it."""

import time
from itertools import count

from jaxmodels.engine.completion import Update
from jaxmodels.errors import JsonObject
from jaxmodels.serving.apis.blocks import Block, Blocks, Change
from jaxmodels.serving.apis.chat import message_of
from jaxmodels.serving.apis.reply import Event, Generation, Reply
from jaxmodels.serving.apis.response_store import ResponseStore, Stored
from jaxmodels.serving.apis.responses_body import ResponsesBody
from jaxmodels.serving.errors import ApiError
from jaxmodels.text.conversation import Message

# By the kind of block: the start of an item's id, and the name of its text's events.
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice"),
    *("parallel_tool_calls", "text", "reasoning", "store", "metadata", "temperature", "top_p"),
}


class ResponsesReply(Reply):
    """`conversation` is what it answers, and goes into the `store` with it."""

    id_prefix = "resp_"

    def __init__(
        self,
        body: ResponsesBody,
        conversation: list[Message],
        store: ResponseStore,
        generation: Generation,
    ) -> None:
        super().__init__(generation)
        self._body = body
        self._conversation = conversation
        self._store = store
        self._blocks = Blocks(parallel_calls=body.parallel_tool_calls)
        self._sequence_numbers = count()
        self._has_begun = False
        self._response = self._response_with("in_progress", output=[])

    def whole(self) -> JsonObject:
        return self._response

    def end(self) -> list[Event]:
        usage = self.usage()
        is_cut_off = self.completions[0].finish_reason == "length"
        self._response = self._response_with(
            "incomplete" if is_cut_off else "completed",
            output=[self._item(block) for block in self._blocks.all],
            incomplete_details={"reason": "max_output_tokens"} if is_cut_off else None,
            completed_at=None if is_cut_off else int(time.time()),
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )
        if self._body.store:
            conversation = [*self._conversation, message_of(self._blocks)]
            self._store.put(self.id, Stored(self._response, conversation))
        return [self._event(self._response["status"], response=self._response)]

    def failure(self, error: ApiError) -> list[Event]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.message}
        # The clients raise at an event that has an "error".
        event = {"type": "error", "sequence_number": next(self._sequence_numbers)}
        event |= cause | {"param": error.param} | error.body
        failed = self._response_with("failed", output=[], error=cause)
        return [event, self._event("failed", response=failed)]

    def _events(self, index: int, update: Update) -> list[Event]:
        changes = self._blocks.add(update)
        if not self._body.stream:
            return []
        events = []
        if not self._has_begun:
            self._has_begun = True
            events += [self._event(n, response=self._response) for n in ("created", "in_progress")]
        for change in changes:
            events += self._events_of(change)
        return events

    def _events_of(self, change: Change) -> list[Event]:
        what, block, text = change
        has_part = block.kind != "call"
        place: JsonObject = {"item_id": self._item_id(block), "output_index": block.index}
        if has_part:
            place["content_index"] = 0
        text_place = place | {"logprobs": []} if block.kind == "content" else place
        name = _TEXT_EVENTS[block.kind]

        if what == "grow":
            return [self._event(f"{name}.delta", **text_place, delta=text)]
        if what == "open":
            empty: JsonObject = {"content": []} if has_part else {"arguments": ""}
            item = self._item(block) | empty | {"status": "in_progress"}
            events = [self._event("output_item.added", output_index=block.index, item=item)]
            if has_part:
                events.append(self._event("content_part.added", **place, part=_part(block, "")))
            return events

        if has_part:
            events = [
                self._event(f"{name}.done", **text_place, text=block.text),
                self._event("content_part.done", **place, part=_part(block, block.text)),
            ]
        else:
            events = [self._event(f"{name}.done", **place, name=block.name, arguments=block.text)]
        item = self._item(block)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _event(self, kind: str, /, **fields: object) -> Event:
        return {
            "type": f"response.{kind}",
            "sequence_number": next(self._sequence_numbers),
        } | fields

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _item(self, block: Block) -> JsonObject:
        item = {
            "id": self._item_id(block),
            "status": "completed" if block.is_whole else "incomplete",
        }
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = [_part(block, block.text)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _response_with(self, status: str, **fields: object) -> JsonObject:
        header = {"id": self.id, "object": "response", "created_at": self.created}
        blank = {"error": None, "incomplete_details": None, "usage": None, "truncation": "disabled"}
        echoed = self._body.model_dump(include=_ECHOED, by_alias=True)
        return {**header, "model": self.model_name, "status": status, **blank, **echoed, **fields}


def _part(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
