"""Learning how calls are written, from the made-up ones in `samples`.

The call's name, id, keys and values are words that the template doesn't have, so what lies between
them is the syntax. `learning` then checks the result, by reading harder calls with it.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from jaxmodels.errors import JsonObject
from jaxmodels.text.replies.formats import (
    JSON,
    PYTHON,
    CallSyntax,
    Constants,
    Envelope,
    Members,
    Slot,
    Tags,
)
from jaxmodels.text.replies.marks import TAG, Marks, leading_space, split_first_atom
from jaxmodels.text.replies.samples import (
    ID,
    KEY,
    NUMBER,
    NUMBER_KEY,
    SECOND_ID,
    SECOND_KEY,
    SECOND_TEXT,
    SECOND_TOOL,
    TEXT,
    TOOL,
    Samples,
)

_ARGUMENTS = {KEY: TEXT, SECOND_KEY: SECOND_TEXT}
_ARGUMENT_WORD = re.compile(f"{KEY}|{SECOND_KEY}|{TEXT}|{SECOND_TEXT}")
_SLOTS = {TOOL: Slot.NAME, ID: Slot.ID}
_SLOT_WORD = re.compile(f"({TOOL}|{ID})")
_CDATA = ("<![CDATA[", "]]>")
_CALL_TAG = re.compile(
    r"(?i)[<\[][|\uff5c]?(tool|function)?.?calls?(.?(start|begin))?[|\uff5c]?[>\]]"
)


class _Span(NamedTuple):
    start: int
    end: int


def learn_calls(samples: Samples) -> CallSyntax | None:
    """Each sample must have only its calls: no header, thought or end token."""
    text = samples.call
    found = _find_json(text) or _find_members(samples) or _find_tags(samples)
    if found is None:
        return None
    arguments, inner = found

    envelope = None
    first_slot = _SLOT_WORD.search(text, endpos=inner.start)
    call = _Span(inner.start if first_slot is None else first_slot.start(), inner.end)
    if isinstance(arguments, Members) and arguments.is_json and (enveloped := _find_envelope(text)):
        envelope, call = enveloped
    return CallSyntax(
        before=text[: call.start],
        head=_with_slots(text[call.start : inner.start]),
        arguments=arguments,
        tail=_with_slots(text[inner.end : call.end]),
        between=_between(samples, call, inner),
        after=text[call.end :],
        envelope=envelope,
    )


def usual_calls(source: str, tokens: Collection[str], marks: Marks) -> tuple[CallSyntax, ...]:
    """For a template that shows tools and writes no calls: JSON or Python, after a tag for calls.

    The tag is one that the template tells the model of, or else one of the tokenizer's.
    """
    mentioned = [match[0] for match in _CALL_TAG.finditer(source) if TAG.fullmatch(match[0])]
    opening = next(iter([*mentioned, *filter(_CALL_TAG.fullmatch, tokens)]), None)
    if opening is None:
        return ()
    closing = next((tag for tag in closings_of(opening) if tag in source or tag in tokens), "")
    shows_an_object = re.search(rf"{re.escape(opening)}(\s|\\n)*{{", source) is not None
    opening, closing = marks.mark(opening), marks.mark(closing)

    in_a_list = CallSyntax(
        before=opening + "[",
        head=('{"name": "', Slot.NAME, '", "arguments": '),
        arguments=JSON,
        tail=("}",),
        between=", ",
        after="]" + closing,
        envelope=Envelope(),
    )
    tagged = in_a_list
    if shows_an_object:
        before, after = opening + "\n", "\n" + closing
        tagged = replace(in_a_list, before=before, between=f"{after}\n{before}", after=after)
    python = replace(in_a_list, head=(Slot.NAME,), arguments=PYTHON, tail=(), envelope=None)
    untagged = [replace(in_a_list, before=before, after="]") for before in ("[", "functools[")]
    return tagged, python, *untagged


def closings_of(opening: str) -> list[str]:
    """The ways in which a closing tag is usually spelled, the likeliest first."""
    renamed = opening
    for word, counterpart in [("start", "end"), ("begin", "end")]:
        renamed = renamed.replace(word, counterpart).replace(word.upper(), counterpart.upper())
    slashed = [f"{opening[:length]}/{opening[length:]}" for length in (1, 2)]
    return slashed if renamed == opening else [renamed, *slashed]


def _with_slots(text: str) -> tuple[str | Slot, ...]:
    return tuple(_SLOTS.get(piece, piece) for piece in _SLOT_WORD.split(text) if piece)


def _between(samples: Samples, call: _Span, inner: _Span) -> str | None:
    """What follows the first of two calls, up to where the second starts as the first did."""
    text = samples.two_calls
    if SECOND_TOOL not in text or not text.startswith(samples.call[: call.end]):
        return None
    head = samples.call[call.start : inner.start].replace(TOOL, SECOND_TOOL).replace(ID, SECOND_ID)
    second = text.find(head, call.end) if SECOND_TOOL in head else -1
    if second < 0:  # an envelope may differ in more than its slots, as by a number
        second = text.find("{", call.end)
    return None if second < 0 else text[call.end : second]


# JSON


def _json_objects(text: str) -> Iterator[tuple[JsonObject, _Span]]:
    """Outer ones first."""
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, _Span(brace.start(), end)


def _find_json(text: str) -> tuple[Members, _Span] | None:
    for value, span in _json_objects(text):
        if value == _ARGUMENTS:
            is_compact = " " not in text[span.start : span.end]
            return JSON._replace(assign=":", separator=",") if is_compact else JSON, span
    return None


def _find_envelope(text: str) -> tuple[Envelope, _Span] | None:
    for value, span in _json_objects(text):
        function = value["function"] if isinstance(value.get("function"), dict) else value
        name_keys = [key for key in function if function[key] == TOOL]
        arguments_keys = [key for key in function if function[key] == _ARGUMENTS]
        if name_keys and arguments_keys:
            usual = Envelope()
            envelope = Envelope(
                name_key=name_keys[0],
                arguments_keys=(*arguments_keys, *usual.arguments_keys),
                other_keys=(*sorted({*value, *function} - {*name_keys, *arguments_keys}), "type"),
            )
            return envelope, span
    return None


# Other syntaxes, in which only the texts between the keys and the values can be seen


class _Gaps(NamedTuple):
    """The texts around the words of two arguments, whose values are strings."""

    before: str
    assign: str
    separator: str
    after: str
    sorts_keys: bool

    @classmethod
    def of(cls, text: str) -> "_Gaps | None":
        gaps = _ARGUMENT_WORD.split(text)
        if len(gaps) != 5 or gaps[1] != gaps[3]:
            return None
        return cls(gaps[0], gaps[1], gaps[2], gaps[4], text.find(SECOND_KEY) < text.find(KEY))


def _before_a_number(samples: Samples) -> str:
    """What is between a key and a value that isn't a string."""
    return samples.number_call.partition(NUMBER_KEY)[2].partition(str(NUMBER))[0]


def _constants(samples: Samples) -> Constants:
    return PYTHON.constants if "True" in samples.flag_call else Constants()


def _find_members(samples: Samples) -> tuple[Members, _Span] | None:
    gaps = _Gaps.of(samples.call)
    assign = _before_a_number(samples)
    if gaps is None or assign.strip() not in (":", "="):
        return None
    opening = gaps.before.rstrip()[-1:]
    closing = {"{": "}", "(": ")"}.get(opening)
    quote = gaps.assign.removeprefix(assign)
    ending = re.match(rf"{re.escape(quote)}\s*{re.escape(closing or '')}", gaps.after)
    if closing is None or not quote or ending is None:
        return None
    members = Members(
        opening=opening,
        closing=closing,
        assign=assign,
        separator=gaps.separator.removeprefix(quote),
        quote=quote,
        has_escapes="\\\\d" in samples.hard_call,
        constants=_constants(samples),
        sorts_keys=gaps.sorts_keys,
    )
    end = len(samples.call) - len(gaps.after) + ending.end()
    return members, _Span(len(gaps.before.rstrip()) - 1, end)


def _find_tags(samples: Samples) -> tuple[Tags, _Span] | None:
    gaps = _Gaps.of(samples.call)
    if gaps is None:
        return None
    closing, opening = split_first_atom(gaps.separator)
    end = split_first_atom(gaps.after.removeprefix(closing))[0]
    before_other = _before_a_number(samples)
    is_regular = gaps.before.endswith(opening.lstrip()) and gaps.after.startswith(closing)
    if not (is_regular and all(text.strip() for text in (opening, gaps.assign, before_other, end))):
        return None
    tags = Tags(
        opening=opening,
        before_string=gaps.assign,
        before_other=before_other,
        closing=closing,
        end=end,
        string_wrapper=_CDATA if _CDATA[0] in samples.hard_call else None,
        constants=_constants(samples),
        sorts_keys=gaps.sorts_keys,
    )
    head = gaps.before.removesuffix(opening.lstrip()).removesuffix(leading_space(opening))
    return tags, _Span(len(head), len(samples.call) - len(gaps.after) + len(closing))
