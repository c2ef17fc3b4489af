"""Learning a reply's format from a chat template.

`learn_format` has the template write `Samples`, and sees what it puts around their words. Then it
reads those samples back. If a call doesn't come out as it went in, the format has no calls, and
tools are refused.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from jaxmodels.text.probes import Probe, habits_of
from jaxmodels.text.replies.call_syntax import closings_of, learn_calls, usual_calls
from jaxmodels.text.replies.formats import Channels, Prompted, ReplyFormat, Thought
from jaxmodels.text.replies.marks import TAG, Marks, atoms, leading_space, split_first_atom
from jaxmodels.text.replies.reading import FormatParser
from jaxmodels.text.replies.samples import (
    ANSWERS,
    CONTENT,
    SECOND_TOOL,
    TEXT,
    THOUGHT,
    TOOL,
    TOOLS,
    Samples,
)
from jaxmodels.text.special_tokens import ControlToken

_ABOUT_REPLIES = re.compile(r"(?i)think|thought|reason|call")
_THOUGHT_TAG = re.compile(r"(?i)[<\[◁][^\s<>\[\]/]{0,20}(think|thought|reason)[\w|]{0,20}[>\]▷]")
_USUAL_THOUGHT_TAG = "<think>"


@lru_cache(32)
def learn_format(
    probe: Probe,
    tokens: tuple[ControlToken, ...],
    stated_thought: tuple[str, str] | None,
    *,
    with_tools: bool,
) -> ReplyFormat:
    """`stated_thought` has the marks from a response template, for a chat template with none."""
    spelled = Samples.of(probe, with_tools=with_tools)
    written = "".join(vars(spelled).values()) + "".join(stated_thought or ())
    marks = Marks(
        token for token in tokens if token.text in written or _ABOUT_REPLIES.search(token.text)
    )
    samples = spelled.map(marks.mark)
    spellings = [token.text for token in marks.tokens.values()]

    thought = _written_thought(samples) or _prompted_thought(samples)
    format = None if thought is None else _layout(samples, marks, thought)
    is_misread = format is not None and not _reads_back(format, samples, ["plain", "reasoned"])
    if format is None or is_misread:
        thought = _usual_thought(spelled.prompt, probe.source, spellings, stated_thought)
        marked = Thought(marks.mark(thought.opening), marks.mark(thought.closing), thought.is_known)
        format = _layout(samples, marks, marked)

    written_call = _replies(format, samples).call
    if TOOL in written_call or TEXT in written_call:
        with_calls = _with_calls(format, samples)
        if not is_misread and with_calls.calls and _reads_back(with_calls, samples, ANSWERS):
            return with_calls
    elif habits_of(probe).shows_tools:
        calls = usual_calls(probe.source, spellings, marks)
        return replace(format, calls=calls, template_writes_calls=not calls)
    return format


def _replies(format: ReplyFormat, samples: Samples) -> Samples:
    """The samples from where the assistant's header ends, so with all of any thought."""
    return samples.after(format.thought.split_prompt(samples.prompt)[0])


# The thought


def _written_thought(samples: Samples) -> Thought | None:
    """Some templates write a thought only beside a call."""
    text = samples.reasoned if THOUGHT in samples.reasoned else samples.reasoned_call
    before, is_written, after = text.partition(THOUGHT)
    if not is_written:
        return None

    opening = before.removeprefix(samples.prompt) if before.startswith(samples.prompt) else ""
    if not opening.strip():  # then the prompt has it, if anything does
        tags = list(TAG.finditer(before))
        opening = before[tags[-1].start() :] if tags else ""
    closing, rest = split_first_atom(after)
    if TAG.fullmatch(closing.strip()):
        closing += leading_space(rest)
    else:
        closing = after.partition(CONTENT)[0] if CONTENT in after else ""
    return Thought(opening, closing, True) if opening.strip() and closing.strip() else None


def _prompted_thought(samples: Samples) -> Thought | None:
    """A prompt may end in an empty thought that answers lack, to tell the model not to think."""
    prompt = samples.prompt_not_to_think
    tags = list(TAG.finditer(prompt))[-2:]
    if len(tags) < 2 or prompt[tags[1].end() :].strip():
        return None
    header = prompt[: tags[0].start()]
    opening, closing = prompt[tags[0].start() : tags[1].start()], tags[1][0]
    is_only_in_prompt = samples.plain.startswith(header + CONTENT)
    return Thought(opening, "\n" + closing, True) if is_only_in_prompt else None


def _usual_thought(
    prompt: str, source: str, tokens: Collection[str], stated: tuple[str, str] | None
) -> Thought:
    """For a template that leaves a thought in the content, or drops it. Its texts aren't marked."""

    def pairs() -> list[tuple[str, str]]:
        in_prompt = [tag[0] for tag in _THOUGHT_TAG.finditer(prompt)]
        in_source = [tag[0] for tag in _THOUGHT_TAG.finditer(source)]
        found = [
            (opening, closing)
            for opening in [*in_prompt, *in_source, *filter(_THOUGHT_TAG.fullmatch, tokens)]
            for closing in closings_of(opening)
            if closing in source or closing in tokens
        ]
        unpaired = [tag for tag in in_prompt if prompt.rstrip().endswith(tag)]
        return found + [(tag, closings_of(tag)[0]) for tag in [*unpaired, _USUAL_THOUGHT_TAG]]

    opening, closing = (tag.strip() for tag in stated or pairs()[0])
    is_known = stated is not None or opening in source or closing in source
    return Thought(f"{opening}\n", f"\n{closing}\n\n", is_known)


# The content


def _layout(samples: Samples, marks: Marks, thought: Thought) -> ReplyFormat:
    """The format, without its calls."""
    format = ReplyFormat(marks=marks, thought=thought)
    replies = _replies(format, samples)
    opening, has_content, closing = replies.plain.partition(CONTENT)
    if not has_content:
        return format
    opening = thought.after_empty_thought(opening)

    inner_marks = marks.special_in(replies.reasoned.partition(CONTENT)[0])
    ends = [mark for mark in marks.special_in(closing) if mark not in inner_marks][:1]
    return replace(
        format,
        content_opening=opening,
        content_closings=(closing.partition(ends[0])[0] if ends else closing,),
        channels=_channels(replies, samples.prompt, thought, opening),
        end_ids=tuple(marks.tokens[mark].id for mark in ends),
        inner_tokens=frozenset(map(marks.spell, inner_marks)),
    )


def _channels(replies: Samples, prompt: str, thought: Thought, opening: str) -> Channels | None:
    """A reply is in parts if, after its thought, it starts again as its prompt ended."""
    after_thought = replies.reasoned.partition(THOUGHT)[2].partition(CONTENT)[0]
    restart = after_thought.removeprefix(thought.closing).removesuffix(opening)
    if not (restart.strip() and prompt.endswith(restart) and TAG.search(opening)):
        return None
    headers = [opening]
    before_content, has_content, _ = replies.content_and_call.partition(CONTENT)
    if (
        has_content
        and atoms(before_content) != atoms(thought.opening)
        and TAG.search(before_content)
    ):
        headers.append(before_content)
    return Channels(restart, tuple(dict.fromkeys(headers)), call_header=None)


# The calls


def _with_calls(format: ReplyFormat, samples: Samples) -> ReplyFormat:
    replies = _replies(format, samples)
    ending, end_ids = _ending_of_calls(format, replies)
    format = replace(format, end_ids=end_ids)
    if TAG.match(ending) and not format.marks.special_in(ending):  # the reply doesn't stop there
        closings = dict.fromkeys([*format.content_closings, ending])
        format = replace(format, content_closings=tuple(closings))

    def only_calls(text: str) -> str:
        text = format.thought.after_empty_thought(text.removesuffix(ending))
        return text.removeprefix(format.content_opening + format.content_closings[0]).lstrip()

    if format.channels is None:
        calls = replies.map(only_calls)
    else:
        format, calls = _split_call_parts(format, format.channels, replies, ending)
    syntax = learn_calls(calls)
    return replace(format, calls=() if syntax is None else (syntax,))


def _ending_of_calls(format: ReplyFormat, replies: Samples) -> tuple[str, tuple[int, ...]]:
    """The text that ends a turn with calls, and the ids of the tokens that end any turn."""
    marks = format.marks
    plain_ending = replies.plain.partition(CONTENT)[2]
    if plain_ending.strip() and replies.call.endswith(plain_ending):
        return plain_ending, format.end_ids

    text = replies.content_and_call
    is_content_last = CONTENT in text and text.index(CONTENT) > text.find(TOOL)
    last_atom = "".join(atoms(replies.call)[-1:])
    is_special = last_atom in marks.special_in(last_atom)
    ends_any_call = SECOND_TOOL in replies.two_calls and replies.two_calls.count(last_atom) > 1
    if is_content_last:
        ending = text.partition(CONTENT)[2]
    elif format.end_ids and is_special and not ends_any_call:
        ending = last_atom + replies.call.rpartition(last_atom)[2]
    else:
        return "", format.end_ids
    end_ids = [marks.tokens[mark].id for mark in marks.special_in(ending)[:1]]
    return ending, tuple(dict.fromkeys([*format.end_ids, *end_ids]))


def _split_call_parts(
    format: ReplyFormat, channels: Channels, replies: Samples, ending: str
) -> tuple[ReplyFormat, Samples]:
    """The format with the header of a call's part, and the samples with only that part's body."""

    def call_part(text: str) -> str:
        parts = text.removesuffix(ending).split(format.thought.closing + channels.restart)
        part = next((part for part in parts if TOOL in part), "")
        return part.removesuffix(format.thought.closing)

    before, _, rest = call_part(replies.call).partition(TOOL)
    usual_end = atoms(channels.content_headers[0])[-1]
    end = usual_end if usual_end in rest else "".join(TAG.findall(rest)[:1])
    if not end:
        return format, replies.map(lambda text: "")
    after = rest.partition(end)[0] + end
    bodies = replies.map(lambda text: call_part(text).removeprefix(before + TOOL + after))
    return replace(format, channels=channels._replace(call_header=(before, after))), bodies


# The check


def _reads_back(format: ReplyFormat, samples: Samples, names: Collection[str]) -> bool:
    """Whether these samples give their answers again, as far as the template has written them."""
    replies = _replies(format, samples)
    end_marks = [format.marks.by_id[id] for id in format.end_ids]
    for name in names:
        answer = ANSWERS[name]
        text, prompted = getattr(replies, name), Prompted.NOTHING
        if not text:
            continue
        if getattr(samples, name).startswith(samples.prompt):
            text = getattr(samples, name).removeprefix(samples.prompt)
            prompted = format.thought.split_prompt(samples.prompt)[1]
        for mark in end_marks:
            text = text.partition(mark)[0]
        parser = FormatParser(format, TOOLS, prompted)
        parser.finish(text)
        message = parser.message()

        calls = [call["function"] for call in answer.get("tool_calls", ())]
        if [call["function"] for call in message.get("tool_calls", ())] != [
            call for call in calls if call["name"] in text
        ]:
            return False
        expected = [word if word in text else "" for word in (THOUGHT, CONTENT)]
        is_as_a_thought = text.replace(CONTENT, THOUGHT) in replies.reasoned_call
        if name == "content_and_call" and is_as_a_thought:
            expected.reverse()
        if [message.get("reasoning_content", ""), message["content"].strip()] != expected:
            return False
    return True
