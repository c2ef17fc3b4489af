"""From a conversation to tokens: the prompt for its next turn, and what to learn from it."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.text.conversation import IMAGE, REASONING_KEYS, ROLES, Conversation, Message
from jaxmodels.text.special_tokens import SpecialTokens
from jaxmodels.text.template import ChatTemplate
from jaxmodels.text.tokenizing import encode_after
from jaxmodels.text.turns import Turn, Turns


class ChatPrompt(NamedTuple):
    ids: list[int]
    conversation: Conversation
    continued: Message | None  # the last message, if the prompt ends inside it
    turn_end: int | None = None  # the token with which the template would end the answer


class Transcript(NamedTuple):
    """Tokens in which each turn follows exactly the prompt that would generate it."""

    ids: list[int]
    turns: list[range]  # where those turns are, each with the token that ends it
    images: list[Any]  # those for which the template has written a placeholder


class ChatEncoder:
    """The one way from messages to tokens, so that training sees what generation will."""

    def __init__(self, tokenizer: Any, backend: Tokenizer | None = None) -> None:
        self._template, self._tokens = ChatTemplate(tokenizer), SpecialTokens(tokenizer, backend)
        self._eos_token = tokenizer.eos_token
        self._encode = lru_cache(32)(self._tokens.encode)  # headers recur in every turn

    def prompt(
        self, conversation: Conversation, continue_final_message: bool | None = None
    ) -> ChatPrompt:
        """By default, the last message is continued if it is the assistant's."""
        turns, last = self._turns(conversation, None), conversation.messages[-1]
        for role in sorted({message["role"] for message in conversation.messages}):
            if not self._template.knows_role(role, conversation):
                warnings.warn(
                    f"The chat template doesn't name the role {role!r:.40}, and copies it as it "
                    f"is. The usual roles are {', '.join(ROLES)}.",
                    stacklevel=1,
                )
        if continue_final_message is None:
            continue_final_message = last["role"] == "assistant"
        if continue_final_message and conversation.images and IMAGE in last["content"]:
            raise JaxModelsError("The last message has an image, so it can't be continued.")
        text = turns.continued_prompt() if continue_final_message else turns.next_prompt()
        if not (ids := self._tokens.encode(text)):
            raise JaxModelsError("The conversation is empty once the chat template has written it.")
        continued = last if continue_final_message else None
        return ChatPrompt(ids, conversation, continued, self.turn_end(conversation))

    def turn_end(self, conversation: Conversation | None = None) -> int | None:
        """The special token that the template writes after an answer, if there is one.

        The tools and variables of `conversation` may change which that is.
        """
        with suppress(JaxModelsError):  # the template may refuse so short a conversation
            if end := self._end_in(self._example(conversation, content=".").closing()):
                return self._tokens.ids[end[0]]
        return None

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
        turns, transcripts = self._turns(conversation, now), list[Transcript]()
        text = end = ""  # of the transcript that can still grow, and its last token
        for index in answers:
            if not _has_text(conversation.messages[index]):
                raise JaxModelsError(
                    f'Message {index + 1} is an empty answer. Give it a text, or "weight": 0.'
                )
            turn = turns.turn(index)
            if not (text and turn.prompt.startswith(text)):
                transcripts.append(Transcript([], [], []))
                text = end = ""
            ids, places, images = transcripts[-1]
            images[:] = conversation.images_before(index)
            context = turn.prompt[len(text) :]
            ids += encode_after(self._encode, end, context)[0]
            # No token spans a special one, so only the text from the last of those can matter.
            lead = "".join(self._tokens.special.split(end + context)[-2:])
            reply, end = self._ended(turn)
            reply_ids, joins = encode_after(self._encode, lead, reply)
            if reply_ids[-1:] != [self._tokens.ids.get(end)]:
                raise JaxModelsError(
                    f"The tokenizer reads the {end} after message {index + 1} as plain text, so "
                    'the model would never stop. Give that token "normalized": false.'
                )
            places.append(range(len(ids), len(ids) + len(reply_ids)))
            ids += reply_ids
            # If a token would span the join, later prompts hold this turn in other tokens.
            text = turn.prompt + reply if joins else ""
        if text and (whole := turns.whole()).startswith(text):
            ids += encode_after(self._encode, end, whole[len(text) :])[0]
            images[:] = conversation.images
        return transcripts

    def _turns(self, conversation: Conversation, now: datetime | None) -> Turns:
        conversation = self._tokens.escape(conversation)
        return Turns(conversation, self._template.bind(conversation, now))

    def _example(self, conversation: Conversation | None, **answer: str) -> Turns:
        """One question and this answer, with the tools and variables of `conversation`."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", **answer}]
        example = (conversation or Conversation([], None, {}))._replace(messages=exchange)
        return self._turns(example, None)

    def _end_in(self, closing: str) -> re.Match[str] | None:
        """Its first special token, but for one that also closes a thought: the answer follows."""
        tokens = self._tokens.special.finditer(closing)
        return next((token for token in tokens if token[0] not in self._thinking_reply), None)

    @cached_property
    def _thinking_reply(self) -> str:
        """What the template writes for an answer with reasoning, up to the end of its content."""
        thought = dict.fromkeys(REASONING_KEYS, ".")
        with suppress(JaxModelsError):  # the template may write no reasoning
            turn = self._example(None, content=".", **thought).turn(1)
            return turn.reply.removesuffix(turn.closing)
        return ""

    def _is_written_as_an_answer(self, conversation: Conversation, index: int) -> bool:
        """As the role "model" is by a template that gives the assistant that name."""
        render = self._template.bind(conversation, None)
        *context, message = conversation.messages[: index + 1]
        with suppress(JaxModelsError):  # the template takes no answer there
            as_answer = render([*context, message | {"role": "assistant"}], None, False)
            return as_answer == render([*context, message], None, False)
        return False

    def _ended(self, turn: Turn) -> tuple[str, str]:
        """The reply up to the token that ends it, and that token."""
        tokens = self._tokens
        end = self._end_in(turn.closing) or _last(tokens.added.finditer(turn.closing))
        if end is None:  # the template has only plain text there, at which nothing would stop
            if self._eos_token is None:
                raise JaxModelsError("The tokenizer has no EOS token with which to end a turn.")
            return turn.reply.removesuffix(turn.closing) + self._eos_token, self._eos_token
        reply = turn.reply.removesuffix(turn.closing[end.end() :]).rstrip()
        if reply.endswith(end[0]):
            return reply, end[0]
        # Some templates end a tool call with a token of its own.
        if (other := _last(tokens.special.finditer(reply))) and other.end() == len(reply):
            return reply, other[0]
        raise JaxModelsError(
            f"The chat template ends a turn in {reply[-40:]!r}, at which a model wouldn't stop. "
            f"Have it write {end[0]} there."
        )


def _has_text(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _last(items: Iterable[Any]) -> Any:
    return [None, *items][-1]
