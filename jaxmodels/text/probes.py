"""Finding out what a chat template does, by having it render made-up exchanges.

The results depend on the template and its variables, and not on any chat's messages or tools. So
they are kept, and the chats that follow render no probe.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.text.conversation import Conversation, Message, Tool, ToolCall, tool_call
from jaxmodels.text.template import ChatTemplate, bind_source

QUESTION = "Zq7question"  # a word that no template has of its own
_QUESTION = {"role": "user", "content": QUESTION}
_ANY_DAY = datetime(2025, 1, 1)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")
_LONGEST_SETTING = 40  # a longer variable is a text for the model, such as a document


class Probe(NamedTuple):
    """A template with its settings. It is made of texts, so that it can be a cache's key."""

    source: str
    defaults: str  # JSON
    settings: str  # JSON of the variables that may change its format

    @classmethod
    def of(cls, template: ChatTemplate, conversation: Conversation) -> "Probe":
        source = template.source(conversation)
        settings = {
            name: value
            for name, value in conversation.variables.items()
            if name not in (*_THINKING_SWITCHES, *_EFFORT_VARIABLES)
            and len(str(value)) <= _LONGEST_SETTING
        }
        return cls(source, json.dumps(template.defaults, default=str), json.dumps(settings))

    def setting(self, **variables: Json) -> "Probe":
        return self._replace(settings=json.dumps(json.loads(self.settings) | variables))

    def thinking(self, *, is_on: bool) -> "Probe":
        """As it is, if the template has no switch for that."""
        switch = thinking_controls(self).switch
        return self if switch is None else self.setting(**{switch: is_on})

    def prompt(self, tools: list[Tool] | None = None) -> str | None:
        return self.render([_QUESTION], tools, as_prompt=True)

    def answer(self, fields: JsonObject, tools: list[Tool] | None = None) -> str | None:
        return self.render([_QUESTION, {"role": "assistant", **fields}], tools)

    def render(
        self, messages: list[Message], tools: list[Tool] | None, *, as_prompt: bool = False
    ) -> str | None:
        """None if the template refuses."""
        conversation = Conversation.parse(messages, tools, self.settings)
        try:
            render = bind_source(self.source, json.loads(self.defaults), conversation, _ANY_DAY)
            return render(conversation.messages, conversation.tools, as_prompt)
        except JaxModelsError:
            return None


def probe_tool(name: str, types: dict[str, str]) -> Tool:
    properties = {key: {"type": type, "description": "A value."} for key, type in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def named_id(call: ToolCall, suffix: object) -> str:
    """The id that a model gives a call, if its template has no other place for the tool's name."""
    return f"functions.{call['function']['name']}:{suffix}"


class ThinkingControls(NamedTuple):
    """The variables by which a template lets its caller steer the thought."""

    switch: str | None  # takes True or False
    effort_variable: str | None
    efforts: tuple[str, ...]  # those of `EFFORTS` that it knows


@lru_cache(32)
def thinking_controls(probe: Probe) -> ThinkingControls:
    """A variable counts only if it changes the prompt. A template may use its name for more."""

    def prompt(name: str, value: Json) -> str | None:
        return probe.setting(**{name: value}).prompt()

    switches = [name for name in _THINKING_SWITCHES if prompt(name, True) != prompt(name, False)]
    switch = next(iter(switches), None)
    if switch is not None:
        probe = probe.setting(**{switch: True})
    for name in _EFFORT_VARIABLES:
        if QUESTION + "effort" in (prompt(name, QUESTION + "effort") or ""):  # it copies any word
            return ThinkingControls(switch, name, _USUAL_EFFORTS)
        named = [e for e in EFFORTS if f'"{e}"' in probe.source or f"'{e}'" in probe.source]
        prompts = {effort: text for effort in named if (text := prompt(name, effort))}
        if len(set(prompts.values())) > 1:
            return ThinkingControls(switch, name, tuple(prompts))
    return ThinkingControls(switch, None, ())


class Habits(NamedTuple):
    """What a template demands of the tools, calls and results that it is given."""

    shows_tools: bool = False
    takes_tools_in_system_message: bool = False  # as JSON text, under "tools"
    needs_whole_tools: bool = False  # each with a description and parameters
    needs_ids: bool = False  # in each call and each result
    needs_short_ids: bool = False  # of nine letters and digits
    names_calls_in_ids: bool = False  # it writes only a call's id, which is `named_id`
    takes_one_call: bool = False  # in a message
    refuses_content_beside_thought: bool = False  # in a message with calls


@lru_cache(32)
def habits_of(probe: Probe) -> Habits:
    names = [f"zq7_tool_{number}" for number in (1, 2)]
    tools = [probe_tool(name, {"key": "string"}) for name in names]

    def exchange(ids: list[str | None], **fields: str) -> str | None:
        calls = [tool_call("zq7_tool_1", {"key": f"Zq7value{id}"}, id) for id in ids]
        results = [{"role": "tool", "content": "A result.", "tool_call_id": id} for id in ids]
        calling = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
        return probe.render([_QUESTION, calling, *results], tools, as_prompt=True)

    shows_tools = names[0] in (probe.prompt(tools) or "")
    system = {"role": "system", "content": "", "tools": names[0]}
    in_system_message = not shows_tools and names[0] in (
        probe.render([system, _QUESTION], None, as_prompt=True) or ""
    )
    bare_tool = {"type": "function", "function": {"name": names[0]}}
    first, second = "Zq7id0001", "Zq7id0002"
    writes_calls = f"Zq7value{first}" in (exchange([first]) or "")
    one_call = {"content": "", "tool_calls": [tool_call(names[0], {}, first)]}
    written_call = probe.answer(one_call) or ""
    return Habits(
        shows_tools=shows_tools or in_system_message,
        takes_tools_in_system_message=in_system_message,
        needs_whole_tools=shows_tools and probe.prompt([bare_tool]) is None,
        needs_ids=writes_calls and exchange([None]) is None,
        needs_short_ids=writes_calls and exchange(["call_" + first]) is None,
        names_calls_in_ids=first in written_call and names[0] not in written_call,
        takes_one_call=writes_calls
        and f"Zq7value{second}" not in (exchange([first, second]) or ""),
        refuses_content_beside_thought=(
            writes_calls and exchange([first], content="A text.", reasoning="A thought.") is None
        ),
    )
