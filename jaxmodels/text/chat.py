"""From a conversation to tokens: the prompt for its next turn, and what to learn from it.

Generation calls `ChatEncoder.prompt`, and training calls `ChatEncoder.transcripts`. Both render
in the same way, so a model learns each answer after exactly the prompt that will generate it.
"""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.text.conversation import IMAGE, ROLES, Conversation, ImageSource, Message
from jaxmodels.text.probes import ProbeSetting, text_after_an_answer, text_of_a_reasoned_answer
from jaxmodels.text.special_tokens import SpecialTokens
from jaxmodels.text.template import ChatTemplate
from jaxmodels.text.tokenizing import encode_after
from jaxmodels.text.turns import Turn, Turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_CONVERSATION = Conversation([], None, {})


class ChatPrompt(NamedTuple):
    ids: list[int]
    conversation: Conversation
    continued: Message | None  # the last message, if the prompt ends inside it
    turn_end: int | None = None  # the token with which the template would end the answer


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
    text: str = ""  # that `ids` spell
    end_token: str = ""  # of the last turn
    is_closed: bool = False  # later prompts hold its last turn in other tokens

    def can_grow_into(self, text: str) -> bool:
        return not self.is_closed and text.startswith(self.text)


class ChatEncoder:
    """The one way from messages to tokens, so that training sees what generation will."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", backend: Tokenizer | None = None
    ) -> None:
        self._template = ChatTemplate(tokenizer)
        self._tokens = SpecialTokens(tokenizer, backend)
        self._eos_token = tokenizer.eos_token
        self._encode = lru_cache(32)(self._tokens.encode)  # headers recur in every turn

    def prompt(
        self, conversation: Conversation, continue_final_message: bool | None = None
    ) -> ChatPrompt:
        """By default, the last message is continued if it is the assistant's."""
        turns = self._turns(conversation, None)
        self._warn_of_unknown_roles(conversation)
        last = conversation.messages[-1]
        if continue_final_message is None:
            continue_final_message = last["role"] == "assistant"
        if continue_final_message and conversation.images and IMAGE in last["content"]:
            raise JaxModelsError("The last message has an image, so it can't be continued.")

        text = turns.continued_prompt() if continue_final_message else turns.next_prompt()
        ids = self._tokens.encode(text)
        if not ids:
            raise JaxModelsError("The conversation is empty once the chat template has written it.")
        continued = last if continue_final_message else None
        return ChatPrompt(ids, conversation, continued, self.turn_end(conversation))

    def turn_end(self, conversation: Conversation = _NO_CONVERSATION) -> int | None:
        """The special token that the template writes after an answer, if there is one.

        The tools and variables of `conversation` may change which that is.
        """
        escaped = self._tokens.escape(conversation._replace(messages=[]))
        try:
            setting = ProbeSetting.of(self._template, escaped)
        except JaxModelsError:  # rendering a real conversation will report it
            return None
        end = self._find_end_token(text_after_an_answer(setting))
        return None if end is None else self._tokens.ids[end[0]]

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
        self, conversation: Conversation, answers: Iterable[int], now: datetime | None = None
    ) -> list[Transcript]:
        """The messages at `answers`, in one transcript for as long as the past isn't rewritten."""
        turns = self._turns(conversation, now)
        drafts: list[_Draft] = []
        for index in answers:
            if _is_empty(conversation.messages[index]):
                raise JaxModelsError(
                    f'Message {index + 1} is an empty answer. Give it a text, or "weight": 0.'
                )
            turn = turns.turn(index)
            if not drafts or not drafts[-1].can_grow_into(turn.prompt):
                drafts.append(_Draft())
            self._add_turn(drafts[-1], turn, index)
            drafts[-1].images = conversation.images_before(index)

        if drafts and not drafts[-1].is_closed:
            self._add_ending(drafts[-1], turns.whole(), conversation)
        return [Transcript(draft.ids, draft.turns, list(draft.images)) for draft in drafts]

    def _add_turn(self, draft: _Draft, turn: Turn, index: int) -> None:
        """Add the new part of the turn's prompt, and then its reply."""
        context = turn.prompt[len(draft.text) :]
        draft.ids += encode_after(self._encode, draft.end_token, context).ids

        # No token spans a special one, so only the text from the last of those can matter.
        text_before = "".join(self._tokens.special.split(draft.end_token + context)[-2:])
        reply, end_token = self._reply_to_its_end(turn)
        encoded = encode_after(self._encode, text_before, reply)
        if encoded.ids[-1:] != [self._tokens.ids.get(end_token)]:
            raise JaxModelsError(
                f"The tokenizer reads the {end_token} after message {index + 1} as plain text, so "
                'the model would never stop. Give that token "normalized": false.'
            )
        draft.turns.append(range(len(draft.ids), len(draft.ids) + len(encoded.ids)))
        draft.ids += encoded.ids
        draft.text = turn.prompt + reply
        draft.end_token = end_token
        draft.is_closed = not encoded.joins_cleanly

    def _add_ending(self, draft: _Draft, whole_text: str, conversation: Conversation) -> None:
        """Add what the template writes after the last answer, unless it rewrites the past."""
        if draft.can_grow_into(whole_text):
            ending = whole_text[len(draft.text) :]
            draft.ids += encode_after(self._encode, draft.end_token, ending).ids
            draft.images = conversation.images

    def _turns(self, conversation: Conversation, now: datetime | None) -> Turns:
        escaped = self._tokens.escape(conversation)
        return Turns(escaped, self._template.bind(escaped, now))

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

    def _reply_to_its_end(self, turn: Turn) -> tuple[str, str]:
        """The reply up to the token that ends it, and that token."""
        end = self._find_end_token(turn.closing) or _last_match(self._tokens.added, turn.closing)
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

    def _find_end_token(self, closing: str) -> re.Match[str] | None:
        """The first special token in `closing` that doesn't also close a thought.

        Generation mustn't stop at one that does, since the answer follows the thought.
        """
        for token in self._tokens.special.finditer(closing):
            if token[0] not in self._reasoned_answer:
                return token
        return None

    @cached_property
    def _reasoned_answer(self) -> str:
        try:
            return text_of_a_reasoned_answer(ProbeSetting.of(self._template, _NO_CONVERSATION))
        except JaxModelsError:  # the tokenizer has a template only for conversations with tools
            return ""


def _is_empty(message: Message) -> bool:
    has_more_than_text = "tool_calls" in message or "reasoning_content" in message
    return not (message["content"].strip() or has_more_than_text)


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(pattern.finditer(text))
    return matches[-1] if matches else None
