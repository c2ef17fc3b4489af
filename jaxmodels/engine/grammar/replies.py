"""The grammar of a whole reply. A thought is free, and the grammar holds after it."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jaxmodels.engine.grammar.arguments import arguments_rule, parameters_of
from jaxmodels.engine.grammar.json_schemas import json_rule, prepared
from jaxmodels.engine.grammar.lark import ANY_TEXT, Rules, either, quoted, without
from jaxmodels.engine.options import Options
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.conversation import function_of
from jaxmodels.text.replies.calls import opening_of
from jaxmodels.text.replies.formats import CallSyntax, Channels, Prompted, Slot
from jaxmodels.text.replies.marks import TAG
from jaxmodels.text.replies.schemas import Schema
from jaxmodels.text.special_tokens import SpecialTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GENERAL_CHOICES = ("auto", "none", "required")
_GAP = r"/[ \n]{1,4}/?"  # between a thought and what follows it, or before a tag
_ID = "/[a-zA-Z0-9]{1,9}/"
_FIRST_WORD = re.compile(r"[^\s>]*>?")


def has_grammar(options: Options, chat: ChatPrompt | None) -> bool:
    has_strict_tool = any(tool.get("strict") is True for tool in _tools(chat))
    return must_call_a_tool(options) or options.json_schema is not None or has_strict_tool


def must_call_a_tool(options: Options) -> bool:
    return options.tool_choice not in ("auto", "none")


def grammar_for(
    tokenizer: "PreTrainedTokenizerBase | None", chat: ChatPrompt | None, options: Options
) -> str | None:
    """None if the options leave the reply free."""
    if not has_grammar(options, chat):
        return None
    must_call = must_call_a_tool(options)
    if tokenizer is None:
        option = "tool_choice" if must_call else "json_schema"
        raise JaxModelsError(f"{option} is about text, so the Generator needs a tokenizer.")
    if options.sampling.min_new_tokens or (chat is not None and chat.continued):
        subject = "A strict tool" if options.json_schema is None else "A JSON schema"
        raise JaxModelsError(
            f"{'A required tool call' if must_call else subject} decides where a reply begins and "
            "ends, so it can't go with a minimum number of tokens or with a message to continue."
        )

    tools = _callable_tools(chat, options)
    if chat is None:
        return "start: " + json_rule(prepared(options.json_schema or {}))
    if tools and not chat.format.calls:
        raise JaxModelsError(
            "This chat template doesn't show how a tool call is written, so one can't be enforced."
        )
    rules = Rules(chat.format.marks, SpecialTokens(tokenizer))
    return rules.grammar(_Reply(rules, chat, options, tools).start())


class _Reply:
    """An answer is one required call, JSON or one call, or else a free text and any calls."""

    def __init__(
        self, rules: Rules, chat: ChatPrompt, options: Options, tools: list[Schema]
    ) -> None:
        self._rules = rules
        self._format = chat.format
        self._prompted = chat.prompted
        self._tools = tools
        self._schema = None if must_call_a_tool(options) else options.json_schema
        self._is_free = not must_call_a_tool(options) and options.json_schema is None

    def start(self) -> str:
        channels = self._format.channels
        return self._in_one_text() if channels is None else self._in_parts(channels)

    def _json(self) -> str:
        return self._rules.rule(json_rule(prepared(self._schema or {})))

    # A reply that is one text, with tags in it

    def _in_one_text(self) -> str:
        rules, thought = self._rules, self._format.thought
        answer = rules.rule(self._answer())
        gap = "" if self._schema is None else _GAP  # free text and calls have their own
        rest_of_thought = f"{self._text_until(thought.closing.strip())} {gap} {answer}"
        if self._prompted is Prompted.OPENING:
            return rest_of_thought
        # Beside a free text, any model may think, as it could without a grammar.
        may_think = thought.is_known and self._prompted is Prompted.NOTHING
        if not (may_think or self._is_free):
            return answer
        return f"{_GAP} {rules.literal(thought.opening.strip())} {rest_of_thought} | {answer}"

    def _answer(self) -> str:
        rules, format = self._rules, self._format
        if self._is_free:
            return self._text_and_calls()
        answers = []
        if self._schema is not None:
            answers.append(f"{rules.literal(format.content_opening.strip())} {self._json()}")
        for syntax in self._syntaxes if self._tools else ():
            answers.append(f"{_GAP} {rules.literal(syntax.before.lstrip())} {self._calls(syntax)}")
        return either(answers)

    @property
    def _syntaxes(self) -> list[CallSyntax]:
        """The template's, or for one that writes no calls, the usual ones that have a tag."""
        first, *others = self._format.calls
        return [first, *(syntax for syntax in others if not syntax.is_bare)]

    def _text_and_calls(self) -> str:
        """Nothing that the parser would take for a call, or for a thought, may pass as text."""
        rules, format = self._rules, self._format
        banned_starts = [quoted(rules.marks.spell(format.thought.opening.strip()))]
        for start in (opening_of(other).strip() for other in format.calls if other.is_bare):
            banned_starts.append(quoted(start) if start else r"/(\[\s*)?\{/")
        opening = rules.literal(format.content_opening.strip())
        opening = opening and f"({opening})?"

        first = self._syntaxes[0]
        before = first.before.strip()
        if first.is_bare:
            bare = f"{_GAP} {rules.unread_token()} {rules.literal(before)} {self._calls(first)}"
            return f"{opening} ({self._free_text(None, banned_starts)} | {bare})"

        calls = {syntax: rules.rule(self._calls(syntax)) for syntax in self._syntaxes}

        def text_and_calls(banned: list[str]) -> str:
            return either(f"{self._text_until(s.before.strip(), banned)} {calls[s]}" for s in calls)

        # Without a closing tag, the parser would take more JSON for another call.
        more = f"{text_and_calls([])}* {self._free_text(before)}" if TAG.search(first.after) else ""
        only_text = self._free_text(before, banned_starts)
        return f"{opening} ({only_text} | {text_and_calls(banned_starts)} {more})"

    # A reply in parts, each with a header

    def _in_parts(self, channels: Channels) -> str:
        rules, thought = self._rules, self._format.thought
        ending = thought.closing.strip()
        next_part = f"{self._text_until(ending)} {rules.literal(channels.restart)}"
        headers = [rules.literal(header) for header in channels.content_headers]
        if words := _channel_and_type(channels):  # a remark before a call is on the call's channel
            headers.append(rules.literal(words[1] + words[3]))

        answers = []
        if self._schema is not None:
            answers.append(f"{headers[0]} {self._json()}")
        if self._tools:
            calls = rules.rule(either(self._call_part(channels, tool) for tool in self._tools))
            if self._is_free:
                more = f"({rules.literal(ending + channels.restart)} {calls})*"
                last_ending = f"({rules.literal(ending)})?"
                answers.append(f"{either(headers)} {self._free_text(ending)} {last_ending}")
                calls = f"({either(headers)} {next_part})? {calls} {more} {last_ending}"
            answers.append(calls)
        if self._prompted is Prompted.OPENING:
            return f"{next_part} {either(answers)}"
        return f"({rules.literal(thought.opening)} {next_part})? {either(answers)}"

    def _call_part(self, channels: Channels, tool: Schema) -> str:
        assert channels.call_header is not None
        rules, syntax = self._rules, self._format.calls[0]
        before, after = (rules.split(text) for text in channels.call_header)
        headers = [rules.sequence([*before, tool["name"], *after])]

        # Unlike their templates, models name the channel first, and put a token before the type.
        if words := _channel_and_type(channels):
            channel, kind, end = words.groups()
            named = rules.sequence([*rules.split(channel), *before, tool["name"]])
            typed = f'" " {rules.unread_token()}'
            headers.append(f"{named} ({typed} {quoted(kind)})? {rules.literal(end)}")
        call = f"{rules.literal(syntax.before)} {self._call(syntax, tool)}"
        return f"{either(headers)} {call} {rules.literal(syntax.after)}"

    # Calls

    def _calls(self, syntax: CallSyntax) -> str:
        """From after their opening. Only a reply that is free to may make several."""
        rules = self._rules
        call = rules.rule(either(self._call(syntax, tool) for tool in self._tools))
        spacing = syntax.before[len(syntax.before.rstrip()) :] if self._is_free else ""
        more = ""
        is_subsumed = syntax.closes_each_call and TAG.search(syntax.after)  # by text and calls
        if self._is_free and syntax.between is not None and not is_subsumed:
            more = f"({rules.literal(syntax.between)} {call})*"
        return f"{rules.literal(spacing)} {call} {more} {rules.literal(syntax.after.rstrip())}"

    def _call(self, syntax: CallSyntax, tool: Schema) -> str:
        """Where the model is free to call or not, only a strict tool's schema is enforced."""
        is_enforced = not self._is_free or tool.get("strict") is True
        parameters = parameters_of(tool if is_enforced else {"parameters": {"type": "object"}})
        arguments = arguments_rule(self._rules, syntax.arguments, parameters)
        head, tail = (self._with_slots(text, tool["name"]) for text in (syntax.head, syntax.tail))
        return f"{head} {arguments} {tail}"

    def _with_slots(self, elements: Iterable[str | Slot], name: str) -> str:
        runs: list[list[str | int]] = [[]]  # between ids
        for element in elements:
            if element is Slot.ID:
                runs.append([])
            else:
                runs[-1] += self._rules.split(element) if isinstance(element, str) else [name]
        return f" {_ID} ".join(map(self._rules.sequence, runs))

    # Free text

    def _text_until(self, literal: str, banned_starts: Iterable[str] = ()) -> str:
        """Any text, and then the literal. Once the literal has begun, it must go on."""
        rules = self._rules
        trigger, rest = self._trigger(literal)
        if isinstance(trigger, int):
            return f"{self._free_text(literal, banned_starts)} {rules.sequence([trigger, *rest])}"
        ended = rules.sequence([trigger], after=without(trigger))
        return f"{self._free_text(literal, banned_starts)} {ended} {rules.sequence(rest)}"

    def _free_text(self, until: str | None, banned_starts: Iterable[str] = ()) -> str:
        """Any text and tokens, without the literal `until`. `banned_starts` are terminals."""
        rules = self._rules
        trigger = None if until is None else self._trigger(until)[0]
        body = without(trigger, "/(?s:.+)/") if isinstance(trigger, str) else "/(?s:.+)/"
        text = rules.terminal(body)
        ends = [*self._format.end_ids, *([trigger] if isinstance(trigger, int) else [])]
        token = rules.other_tokens(but=ends)
        more = f"({token} {text}?)*" if token else ""
        starts = list(banned_starts)
        if not starts:
            return rules.rule(f"{text}? {more}")

        # Tokens that the parser passes over can't come first, or they would hide such a start.
        first = f"({body}) & /(?s:.*)\\S(?s:.*)/ & ~(/\\s*/ {either(starts)} {ANY_TEXT})"
        return rules.rule(f"({rules.terminal(first)} {more} | {_GAP})")

    def _trigger(self, literal: str) -> tuple[str | int, list[str | int]]:
        """The token or the word by which a literal is known, and what follows that in it."""
        first, *rest = self._rules.split(literal)
        if isinstance(first, int):
            return first, rest
        if first == "<" and rest:  # a tag with a token in it
            return rest[0], rest[1:]
        word = _FIRST_WORD.match(first)
        assert word is not None
        trigger = first if len(word[0]) < 4 else word[0]
        return trigger, [first[len(trigger) :], *rest]


def _channel_and_type(channels: Channels) -> re.Match[str] | None:
    """If a call's header ends like `<|channel|>commentary json<|message|>`, those three parts."""
    after_name = "" if channels.call_header is None else channels.call_header[1]
    return re.fullmatch(rf"(\S+) (\w+)({TAG.pattern})", after_name)


def _tools(chat: ChatPrompt | None) -> list[Schema]:
    return [] if chat is None else [function_of(tool) for tool in chat.conversation.tools or ()]


def _callable_tools(chat: ChatPrompt | None, options: Options) -> list[Schema]:
    """The functions of which `tool_choice` lets the reply call one."""
    by_name = {function["name"]: function for function in _tools(chat)}
    if must_call_a_tool(options) and not by_name:
        raise JaxModelsError("tool_choice needs a conversation with tools.")
    if options.tool_choice in _GENERAL_CHOICES:
        return list(by_name.values())
    if options.tool_choice not in by_name:
        choices = [*_GENERAL_CHOICES, *by_name]
        raise JaxModelsError(unknown("The tool_choice", options.tool_choice, choices))
    return [by_name[options.tool_choice]]
