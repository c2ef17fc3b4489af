"""What a chat template writes for some made-up answers, from which its format is learned."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from jaxmodels.errors import JsonObject
from jaxmodels.text.conversation import Message, ToolCall, tool_call
from jaxmodels.text.probes import QUESTION, Probe, habits_of, named_id, probe_tool

# Words that no template has of its own.
THOUGHT = "Zq7thought"
CONTENT = "Zq7content"
TOOL, SECOND_TOOL = "zq7_tool", "zq7_second"
ID, SECOND_ID = "Zq7id0001", "Zq7id0002"  # some templates insist on nine letters and digits
KEY, SECOND_KEY = "zq7_y", "zq7_x"  # not in order, which shows whether a template sorts them
NUMBER_KEY, _FLAG_KEY = "zq7_number", "zq7_flag"
TEXT, SECOND_TEXT = "Zq7text", "Zq7other"
NUMBER = 70707

_HARD_ARGUMENTS = {
    KEY: "a \"b\" 'c' \\d\n <é> & }",
    SECOND_KEY: "7",
    NUMBER_KEY: -1.5,
    _FLAG_KEY: True,
    "zq7_list": [1, None, {"key": "é\n"}],
}
_PARAMETER_TYPES = {
    KEY: "string",
    SECOND_KEY: "string",
    NUMBER_KEY: "number",
    _FLAG_KEY: "boolean",
    "zq7_list": "array",
}
TOOLS = [probe_tool(name, _PARAMETER_TYPES) for name in (TOOL, SECOND_TOOL)]
_TEXTS_CALL = tool_call(TOOL, {KEY: TEXT, SECOND_KEY: SECOND_TEXT}, ID)


def _calling(*calls: ToolCall, **fields: str) -> Message:
    return {"content": "", "tool_calls": list(calls), **fields}


# By the field of `Samples` that has each one's text.
ANSWERS: dict[str, JsonObject] = {
    "plain": {"content": CONTENT},
    "reasoned": {"content": CONTENT, "reasoning_content": THOUGHT},
    "call": _calling(_TEXTS_CALL),
    "number_call": _calling(tool_call(TOOL, {NUMBER_KEY: NUMBER}, ID)),
    "flag_call": _calling(tool_call(TOOL, {_FLAG_KEY: True}, ID)),
    "two_calls": _calling(_TEXTS_CALL, tool_call(SECOND_TOOL, {KEY: TEXT}, SECOND_ID)),
    "hard_call": _calling(tool_call(TOOL, _HARD_ARGUMENTS, ID)),
    "empty_call": _calling(tool_call(TOOL, {}, ID)),
    "content_and_call": _calling(_TEXTS_CALL, content=CONTENT),
    "reasoned_call": _calling(_TEXTS_CALL, reasoning_content=THOUGHT),
}


def _with_named_ids(answer: Message) -> Message:
    calls = [call | {"id": named_id(call, call["id"])} for call in answer.get("tool_calls", ())]
    return answer | {"tool_calls": calls}


@dataclass(frozen=True)
class Samples:
    """What follows the question, for each of `ANSWERS`. It is empty if the template refused."""

    prompt: str
    prompt_not_to_think: str
    plain: str
    reasoned: str
    call: str
    number_call: str
    flag_call: str
    two_calls: str
    hard_call: str
    empty_call: str
    content_and_call: str
    reasoned_call: str

    @classmethod
    def of(cls, probe: Probe, *, with_tools: bool) -> "Samples":
        def after_question(text: str | None) -> str:
            return (text or "").rpartition(QUESTION)[2]

        tools = TOOLS if with_tools else None
        not_to_think = after_question(probe.thinking(is_on=False).prompt(tools))
        probe = probe.thinking(is_on=True)  # so that the template shows its marks
        answers = ANSWERS
        if with_tools and habits_of(probe).names_calls_in_ids:
            answers = {name: _with_named_ids(answer) for name, answer in ANSWERS.items()}
        texts = {name: after_question(probe.answer(answers[name], tools)) for name in answers}
        return cls(
            prompt=after_question(probe.prompt(tools)), prompt_not_to_think=not_to_think, **texts
        )

    def map(self, change: Callable[[str], str]) -> "Samples":
        changed = {field.name: change(getattr(self, field.name)) for field in fields(self)}
        return replace(self, **changed)

    def after(self, header: str) -> "Samples":
        """Each without the part of `header` that it starts with, which is mostly all of it."""
        shared = os.path.commonprefix  # these aren't paths
        return self.map(lambda text: text.removeprefix(shared([header, text])))
