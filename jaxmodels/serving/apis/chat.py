"""The replies of /v1/chat/completions."""

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.errors import JsonObject
from jaxmodels.serving.apis.blocks import Block, Blocks, Change
from jaxmodels.serving.apis.completions import ChoicesReply, finish_reason_of
from jaxmodels.serving.apis.reply import Generation
from jaxmodels.serving.logprobs import chat_logprobs, scored_tokens
from jaxmodels.serving.protocol import ChatBody
from jaxmodels.text.conversation import Message


class ChatReply(ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._blocks: dict[int, Blocks] = {}  # by the choice's index

    def _choice(self, index: int, completion: Completion) -> JsonObject:
        return {
            "message": message_of(self._blocks[index]) | {"refusal": None},
            "logprobs": self._logprobs(index, completion),
            "finish_reason": self._finish_reason(index, completion),
        }

    def _deltas(self, index: int, update: Update) -> list[JsonObject]:
        is_first = index not in self._blocks
        if is_first:
            self._blocks[index] = Blocks(parallel_calls=self.body.parallel_tool_calls)
        blocks = self._blocks[index]
        changes = blocks.add(update)
        if not self.body.stream:
            return []

        deltas: list[JsonObject] = [
            {"delta": delta} for change in changes if (delta := _delta(change, blocks))
        ]
        if update.logprobs:
            deltas = deltas or [{"delta": {"content": ""}}]
            deltas[0]["logprobs"] = self._logprobs(index, update)
        if is_first:
            deltas.insert(0, {"delta": {"role": "assistant", "content": ""}})
        if update.completion is not None:
            finish_reason = self._finish_reason(index, update.completion)
            deltas.append({"delta": {}, "finish_reason": finish_reason})
        return deltas

    def _finish_reason(self, index: int, completion: Completion) -> str:
        reason = finish_reason_of(completion)
        makes_calls = reason == "stop" and self._blocks[index].has_only_whole_calls
        return "tool_calls" if makes_calls else reason

    def _logprobs(self, index: int, result: Completion | Update) -> JsonObject | None:
        if not self.body.logprobs:
            return None
        tokens = scored_tokens(result.token_ids, result.logprobs, result.top_logprobs)
        eos_ids = self.requests[index].options.sampling.eos_ids
        return chat_logprobs(self._speller(), tokens, eos_ids)


def message_of(blocks: Blocks) -> Message:
    message: Message = {"role": "assistant", "content": blocks.text_of("content")}
    if reasoning := blocks.text_of("reasoning"):
        message["reasoning_content"] = reasoning
    if blocks.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [_call(block, block.text) for block in blocks.calls]
    return message


def _call(block: Block, arguments: str) -> JsonObject:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.id, "type": "function", "function": function}


def _delta(change: Change, blocks: Blocks) -> JsonObject | None:
    what, block, text = change
    if block.kind != "call":
        field = "content" if block.kind == "content" else "reasoning_content"
        return {field: text} if what == "grow" else None
    if what == "close":
        return None
    call = _call(block, "") if what == "open" else {"function": {"arguments": text}}
    return {"tool_calls": [{"index": blocks.calls.index(block)} | call]}
