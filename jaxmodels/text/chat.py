"""From a conversation to tokens: the prompt for its next turn, and what to learn from it.

Generation calls `ChatEncoder.prompt`, and training calls `ChatEncoder.transcripts`. Both render
in the same way, so a model learns each answer after exactly the prompt that will generate it.
"""

import re
import secrets
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.text.conversation import (
    IMAGE,
    ROLES,
    Conversation,
    ImageSource,
    Message,
    ToolCall,
    tool_call,
)
from jaxmodels.text.effort import Effort, resolve_effort
from jaxmodels.text.fitting import fitted
from jaxmodels.text.learned_turns import LearnedTurns
from jaxmodels.text.probes import Probe, habits_of, thinking_controls
from jaxmodels.text.replies.formats import Prompted, ReplyFormat, Thought
from jaxmodels.text.replies.learning import learn_format
from jaxmodels.text.replies.templated import stated_thought_marks
from jaxmodels.text.special_tokens import SpecialTokens, any_of
from jaxmodels.text.template import ChatTemplate, Render
from jaxmodels.text.tokenizing import encode_after
from jaxmodels.text.turns import Turn, Turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_CONVERSATION = Conversation([], None, {})
# Digits survive JSON and escaping, and random ones are in nobody's text.
_CALL_MARK, _RESULT_MARK = (f"{secrets.randbits(64):020}" for _ in range(2))


class ChatPrompt(NamedTuple):
    ids: list[int]
    conversation: Conversation
    continued: Message | None  # the last message, if the prompt ends inside it
    format: ReplyFormat  # of the reply
    prompted: Prompted  # how much of that reply's thought the prompt has written
    thinking_budget: int | None = None  # that its reasoning effort comes to


class Transcript(NamedTuple):
    """Tokens in which each turn follows exactly the prompt that would generate it."""

    ids: list[int]
    turns: list[range]  # where those turns are, each with the token that ends it
    images: list[ImageSource]  # those for which the template has written a placeholder


@dataclass
class _Draft:
    """A transcript while turns are being added to it."""

    ids: list[int] = field(default_factory=list)
    turns: list[range] = field(default_factory=list)
    images: tuple[ImageSource, ...] = ()
    prompt: list[str] = field(default_factory=list)  # of the last turn, in pieces
    reply: str = ""  # of that turn. With the prompt, it is what `ids` spell
    end_token: str = ""  # of the last turn
    is_closed: bool = False  # later prompts hold its last turn in other tokens

    def rest_of(self, text: str, *, is_after_prompt: bool = False) -> str | None:
        """What `text` adds to this, or None if it doesn't go on from it."""
        known = self.reply if is_after_prompt else "".join(self.prompt) + self.reply
        return text[len(known) :] if not self.is_closed and text.startswith(known) else None


class ChatEncoder:
    """The one way from messages to tokens, so that training sees what generation will."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", backend: Tokenizer | None = None
    ) -> None:
        self._template = ChatTemplate(tokenizer)
        self._tokens = SpecialTokens(tokenizer, backend)
        self._eos_token = tokenizer.eos_token
        self._encode = lru_cache(32)(self._tokens.encode)  # headers recur in every turn
        stated_thought = stated_thought_marks(tokenizer)
        learn = partial(
            learn_format, tokens=self._tokens.control_tokens, stated_thought=stated_thought
        )
        self._learn = lru_cache(8)(learn)  # which spares comparing all those tokens for each chat

    def prompt(
        self,
        conversation: Conversation,
        continue_final_message: bool | None = None,
        *,
        reasoning_effort: str | None = None,
        is_checked: bool = True,
        now: datetime | None = None,
    ) -> ChatPrompt:
        """By default, the last message is continued if it is the assistant's.

        If `is_checked`, anything that the template would leave out is an error.
        """
        effort = self._effort(reasoning_effort, conversation)
        conversation = conversation._replace(variables=effort.variables)
        last = conversation.messages[-1]
        if continue_final_message is None:
            continue_final_message = last["role"] == "assistant"
        if continue_final_message and conversation.images and IMAGE in last["content"]:
            raise JaxModelsError("The last message has an image, so it can't be continued.")

        format = self.format(conversation)
        escaped = self._tokens.escape(conversation)
        render = self._render(escaped, format, now)
        if is_checked:
            self._warn_of_unknown_roles(conversation)
        if continue_final_message:
            text = Turns(escaped, render, _inline_thought(format)).continued_prompt()
        elif is_checked:
            text = Turns(escaped, render, _inline_thought(format)).next_prompt()
        else:
            text = render(escaped.messages, escaped.tools, True)

        ids = self._tokens.encode(text)
        if not ids:
            raise JaxModelsError("The conversation is empty once the chat template has written it.")
        if continue_final_message:
            return ChatPrompt(ids, conversation, last, format, Prompted.NOTHING, effort.budget)
        return ChatPrompt(ids, conversation, None, format, format.prompted(text), effort.budget)

    def after_calls(
        self, prompt: ChatPrompt, calls: list[ToolCall], results: list[Message], ends: Sequence[int]
    ) -> ChatPrompt:
        """The next turn's prompt, with only the ids that follow the token which ended the calls.

        A template may rewrite a turn once it is past, so that turn is rendered with a mark for its
        arguments, and all up to the first of `ends` after the mark is left out.
        """
        marked_calls = [
            tool_call(call["function"]["name"], {"mark": _CALL_MARK}, call.get("id"))
            for call in calls
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": marked_calls}

        def followed_by(results: list[Message]) -> tuple[Conversation, str]:
            added = Conversation.parse([turn, *results]).messages
            whole = prompt.conversation._replace(messages=prompt.conversation.messages + added)
            escaped = self._tokens.escape(whole)
            render = self._render(escaped, prompt.format, None)
            return whole, render(escaped.messages, escaped.tools, True)

        _, probed = followed_by([result | {"content": _RESULT_MARK} for result in results])
        between, *after_results = probed.rpartition(_CALL_MARK)[2].split(_RESULT_MARK)
        end_tokens = any_of(token for token, id in self._tokens.ids.items() if id in ends)
        end = end_tokens.search(between)
        if _CALL_MARK not in probed or len(after_results) < len(results) or end is None:
            raise JaxModelsError(
                "The chat template must write tool calls, then a token at which the model stops, "
                "and then their results. Use one that does, or leave out the tools."
            )
        conversation, text = followed_by(results)
        rest = text.rpartition(_CALL_MARK)[2][end.end() :]
        ids = encode_after(self._encode, end[0], rest).ids
        return prompt._replace(
            ids=ids, conversation=conversation, prompted=prompt.format.prompted(text)
        )

    def whole(self, conversation: Conversation, now: datetime | None = None) -> list[int]:
        """A finished conversation, as a reward model reads it."""
        conversation = conversation._replace(variables=self._effort(None, conversation).variables)
        format = self.format(conversation)
        escaped = self._tokens.escape(conversation)
        turns = Turns(escaped, self._render(escaped, format, now), _inline_thought(format))
        self._warn_of_unknown_roles(conversation)
        return self._tokens.encode(turns.checked_whole())

    def format(self, conversation: Conversation = _NO_CONVERSATION) -> ReplyFormat:
        """Of the replies to this conversation, whose variables may change it."""
        probe = Probe.of(self._template, conversation)
        return self._learn(probe, with_tools=_involves_tools(conversation))

    def require_known_roles(self, conversation: Conversation) -> None:
        """Only the role "assistant" is learned, so an answer under any other would be lost."""
        for index, message in enumerate(conversation.messages):
            role = message["role"]
            if role in ROLES or message.get("weight") == 0:
                continue
            is_known = self._template.knows_role(role, conversation)
            if not is_known or self._is_written_as_an_answer(conversation, index):
                problem = unknown(f"Message {index + 1}'s role", f"{role:.40}", ROLES)
                raise JaxModelsError(f'{problem}. If it is only context, give it "weight": 0.')

    def transcripts(
        self, conversation: Conversation, answers: Sequence[int], now: datetime | None = None
    ) -> list[Transcript]:
        """The messages at `answers`, in one transcript for as long as the past isn't rewritten."""
        for index in answers:
            if _is_empty(conversation.messages[index]):
                raise JaxModelsError(
                    f'Message {index + 1} is an empty answer. Give it a text, or "weight": 0.'
                )
        conversation = conversation._replace(variables=self._effort(None, conversation).variables)
        format = self.format(conversation)
        escaped = self._tokens.escape(conversation)
        turns = LearnedTurns(escaped, self._render(escaped, format, now), _inline_thought(format))

        drafts: list[_Draft] = []
        for index, turn in zip(answers, turns.at(answers), strict=True):
            last, extends = drafts[-1] if drafts else None, turn.extends_last_prompt
            context = None if last is None else last.rest_of(turn.prompt, is_after_prompt=extends)
            if context is None:
                context = "".join(last.prompt if last and extends else ()) + turn.prompt
                drafts.append(_Draft())
            self._add_turn(drafts[-1], turn._replace(prompt=context), index, format)
            if conversation.images:
                drafts[-1].images = conversation.images_before(index)

        if drafts and not drafts[-1].is_closed:
            self._add_ending(drafts[-1], turns.whole(), conversation)
        return [Transcript(draft.ids, draft.turns, list(draft.images)) for draft in drafts]

    def _add_turn(self, draft: _Draft, turn: Turn, index: int, format: ReplyFormat) -> None:
        """Add the turn's prompt, which is only the part that is new, and then its reply."""
        context = turn.prompt
        draft.ids += encode_after(self._encode, draft.end_token, context).ids

        # No token spans a special one, so only the text from the last of those can matter.
        text_before = "".join(self._tokens.special.split(draft.end_token + context)[-2:])
        reply, end_token = self._reply_to_its_end(turn, format)
        encoded = encode_after(self._encode, text_before, reply)
        if encoded.ids[-1:] != [self._tokens.ids.get(end_token)]:
            raise JaxModelsError(
                f"The tokenizer reads the {end_token} after message {index + 1} as plain text, so "
                'the model would never stop. Give that token "normalized": false.'
            )
        draft.turns.append(range(len(draft.ids), len(draft.ids) + len(encoded.ids)))
        draft.ids += encoded.ids
        draft.prompt += [draft.reply, context]
        draft.reply = reply
        draft.end_token = end_token
        draft.is_closed = not encoded.joins_cleanly

    def _add_ending(self, draft: _Draft, whole_text: str, conversation: Conversation) -> None:
        """Add what the template writes after the last answer, unless it rewrites the past."""
        ending = draft.rest_of(whole_text)
        if ending is not None:
            draft.ids += encode_after(self._encode, draft.end_token, ending).ids
            draft.images = conversation.images

    def _effort(self, effort: str | None, conversation: Conversation) -> Effort:
        if effort is None and "enable_thinking" not in conversation.variables:
            return Effort(conversation.variables, None)
        controls = thinking_controls(Probe.of(self._template, conversation))
        return resolve_effort(effort, conversation.variables, controls)

    def _render(self, escaped: Conversation, format: ReplyFormat, now: datetime | None) -> Render:
        render = self._template.bind(escaped, now)
        if not _involves_tools(escaped):
            return render
        return fitted(render, habits_of(Probe.of(self._template, escaped)), format)

    def _warn_of_unknown_roles(self, conversation: Conversation) -> None:
        for role in sorted({message["role"] for message in conversation.messages}):
            if not self._template.knows_role(role, conversation):
                warnings.warn(
                    f"The chat template doesn't name the role {role!r:.40}, and copies it as it "
                    f"is. The usual roles are {', '.join(ROLES)}.",
                    stacklevel=1,
                )

    def _is_written_as_an_answer(self, conversation: Conversation, index: int) -> bool:
        """True for the role "model", say, under a template that gives the assistant that name."""
        render = self._template.bind(conversation, None)
        *context, message = conversation.messages[: index + 1]
        try:
            as_answer = render([*context, message | {"role": "assistant"}], None, False)
            return as_answer == render([*context, message], None, False)
        except JaxModelsError:  # the template takes no answer there
            return False

    def _reply_to_its_end(self, turn: Turn, format: ReplyFormat) -> tuple[str, str]:
        """The reply up to the token that ends it, and that token."""
        # Generation mustn't stop at a token that also closes a thought, which the answer follows.
        specials = self._tokens.special.finditer(turn.closing)
        end = next((token for token in specials if token[0] not in format.inner_tokens), None)
        end = end or _last_match(self._tokens.added, turn.closing)
        if end is None:  # the template has only plain text there, at which nothing would stop
            if self._eos_token is None:
                raise JaxModelsError("The tokenizer has no EOS token with which to end a turn.")
            return turn.reply.removesuffix(turn.closing) + self._eos_token, self._eos_token

        reply = turn.reply.removesuffix(turn.closing[end.end() :]).rstrip()
        if reply.endswith(end[0]):
            return reply, end[0]
        # Some templates end a tool call with another token than they end a text with.
        last_special = _last_match(self._tokens.special, reply)
        if last_special is not None and last_special.end() == len(reply):
            return reply, last_special[0]
        raise JaxModelsError(
            f"The chat template ends a turn in {reply[-40:]!r}, at which a model wouldn't stop. "
            f"Have it write {end[0]} there."
        )


def _involves_tools(conversation: Conversation) -> bool:
    has_calls = any("tool_calls" in message for message in conversation.messages)
    return has_calls or bool(conversation.tools)


def _inline_thought(format: ReplyFormat) -> Thought | None:
    """The marks with which a content may hold its own thought."""
    return format.spelled_thought if format.channels is None else None


def _is_empty(message: Message) -> bool:
    has_more_than_text = "tool_calls" in message or "reasoning_content" in message
    return not (message["content"].strip() or has_more_than_text)


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(pattern.finditer(text))
    return matches[-1] if matches else None
