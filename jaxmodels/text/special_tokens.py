"""Telling the control tokens that a chat template writes from those that a message spells.

`SpecialTokens.escape` swaps each control token in a conversation for a stand-in, which the template
copies like any other text. `SpecialTokens.encode` then reads the control tokens that are left as
tokens, and the stand-ins as the text that they replaced.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import AddedToken, Tokenizer

from jaxmodels.errors import Json
from jaxmodels.text.conversation import REASONING_KEYS, Conversation, Message
from jaxmodels.text.tokenizing import plain_backend

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Digits survive JSON, escaping and a change of case. Random ones are in nobody's text.
_STAND_IN_PREFIX = f"{secrets.randbits(64):020}"
_STAND_IN = re.compile(rf"{_STAND_IN_PREFIX}(\d{{8}})")
# Tokens such as <think> and </tool_call>, with which a model lays out its own reply.
_REPLY_MARK = re.compile(r"(?i)[<\[◁].*(think|thought|(tool|function).?call|python_tag).*[>\]▷]")
# Tokens such as <|user|> and <tool_response>, whether or not this template spells them.
_CHAT_MARK = re.compile(r"(?i)<[|\uff5c].+[|\uff5c]>|</?tool.*>")


class ControlToken(NamedTuple):
    id: int
    text: str
    is_special: bool  # then decoding leaves it out


class SpecialTokens:
    """A tokenizer's added tokens. `escape` a conversation, render it, and `encode` the text.

    Control tokens are the special ones, and those added ones that lay out a chat. Other added
    tokens, such as runs of spaces or HTML tags, are vocabulary.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", backend: Tokenizer | None = None
    ) -> None:
        """`backend` is the tokenizer's `plain_backend`, which is slow to make but twice as fast."""
        self._tokenizer = tokenizer
        self._backend = None if tokenizer.split_special_tokens else backend
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self.ids = {token.content: id for id, token in self._added.items()}
        self.special = any_of(token.content for token in self._added.values() if token.special)
        self.added = any_of(token for token in self.ids if not token.isspace())

    def escape(self, conversation: Conversation) -> Conversation:
        """The conversation with a stand-in for each control token that it may not hold."""
        variables = dict(conversation.variables)
        for name, value in conversation.variables.items():
            if not name.endswith("_token"):  # one like eos_token is part of the template
                variables[name] = self._escaped(value, self._control_ids)
        return conversation._replace(
            messages=[self._escaped_message(message) for message in conversation.messages],
            tools=self._escaped(conversation.tools, self._control_ids),
            variables=variables,
        )

    def encode(self, text: str) -> list[int]:
        """The ids of what a template wrote for an escaped conversation."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_in_python(text)
        if _STAND_IN_PREFIX not in text:
            ids = self._encode_plainly(text)
            # A normalizer can make a control token out of other text, such as "<THINK>".
            written = [self.ids[token] for token in self._control_pattern.findall(text)]
            encoded = [id for id in ids if id in self._control_ids]
            if encoded == written:
                return ids
        return self._encode_with_stand_ins(text)

    def warm_up(self) -> None:
        """Do now what would delay the first conversation that spells a control token."""
        self.encode("".join(map(_stand_in, self._control_ids)))

    @cached_property
    def control_tokens(self) -> tuple[ControlToken, ...]:
        return tuple(
            ControlToken(id, self._added[id].content, self._added[id].special)
            for id in sorted(self._control_ids)
        )

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        listed = getattr(self._tokenizer, "chat_control_tokens", None) or ()
        templates = str(self._tokenizer.chat_template)

        def is_control(token: AddedToken) -> bool:
            text = token.content
            if token.special or text in listed:
                return True
            if _REPLY_MARK.fullmatch(text) or _CHAT_MARK.fullmatch(text):
                return True
            is_tag = text.startswith(("<", "[")) and len(text) > 2
            return is_tag and text in templates

        return frozenset(
            id for id, token in self._added.items() if token.content.strip() and is_control(token)
        )

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of(self._added[id].content for id in self._control_ids)

    @cached_property
    def _framing_ids(self) -> frozenset[int]:
        """The tokens that no message may hold: the special ones, other than a reply's marks."""
        return frozenset(
            id
            for id in self._control_ids
            if self._added[id].special and not _REPLY_MARK.fullmatch(self._added[id].content)
        )

    def _escaped_message(self, message: Message) -> Message:
        escaped = self._escaped(message, self._control_ids)
        # The assistant writes marks such as <think>, and a system text may ask it to.
        if message["role"] in ("assistant", "system", "developer"):
            for key in message.keys() & {"content", *REASONING_KEYS}:
                escaped[key] = self._escaped(message[key], self._framing_ids)
        return escaped

    def _escaped(self, value: Json, ids: Collection[int]) -> Json:
        """A JSON value, with a stand-in wherever it spells one of these tokens."""

        def replace(match: re.Match[str]) -> str:
            id = self.ids[match[0]]
            return _stand_in(id) if id in ids else match[0]

        if isinstance(value, dict):
            return type(value)(  # a call's arguments have a dict class that must be kept
                (self._escaped(key, ids), self._escaped(item, ids)) for key, item in value.items()
            )
        if isinstance(value, list):
            return [self._escaped(item, ids) for item in value]
        if isinstance(value, str):
            return self._control_pattern.sub(replace, value)
        return value

    def _unescaped(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self._added[int(match[1])].content, text)

    def _encode_plainly(self, text: str, *, as_text: bool = False) -> list[int]:
        if self._backend is not None:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )

    def _encode_with_stand_ins(self, text: str) -> list[int]:
        """Encode with a copy of the tokenizer that reads only stand-ins as control tokens."""
        control_tokens = tuple((id, self._added[id]) for id in sorted(self._control_ids))
        copy = _copy_with_stand_ins(self._tokenizer, len(self._added), control_tokens)
        ids = []
        for id in copy.backend.encode(self._swap_stand_ins(text), add_special_tokens=False).ids:
            if id in self._control_ids and id != self._tokenizer.unk_token_id:
                # A Unigram model has control tokens among its ordinary pieces too. Spell it out.
                for letter in self._added[id].content:
                    ids += [piece.id for piece in copy.backend.model.tokenize(letter)]
            else:
                ids.append(copy.control_ids.get(id, id))
        return ids

    def _swap_stand_ins(self, text: str) -> str:
        """Put stand-ins for the template's control tokens, and the messages' text back."""
        encoding = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        pieces = []
        position = 0
        for id, (start, end) in zip(encoding.input_ids, encoding.offset_mapping, strict=True):
            if id not in self._control_ids:
                continue
            token = self._added[id].content.strip()
            token_start = text.find(token, start, end)
            if token_start >= 0:  # or else the normalizer made it out of other text
                pieces += [self._unescaped(text[position:token_start]), _stand_in(id)]
                position = token_start + len(token)
        return "".join(pieces) + self._unescaped(text[position:])

    def _encode_in_python(self, text: str) -> list[int]:
        """For a tokenizer without a backend, which encodes each text between added tokens alone."""
        if _STAND_IN_PREFIX not in text:
            return self._encode_plainly(text)
        pieces = any_of(self.ids).split(text)  # with added tokens at the odd places
        tokens = [None, *(self._added[self.ids[token]] for token in pieces[1::2]), None]
        ids = []
        for before, between, after in zip(tokens, pieces[::2], tokens[1:], strict=False):
            if before is not None and before.rstrip:
                between = between.lstrip()
            if after is not None and after.lstrip:
                between = between.rstrip()
            if between:
                ids += self._encode_plainly(self._unescaped(between), as_text=True)
            if after is not None:
                ids.append(self.ids[after.content])
        return ids


class _StandInTokenizer(NamedTuple):
    """It reads control tokens as text, and has a token for the stand-in of each."""

    backend: Tokenizer
    control_ids: dict[int | None, int]  # by the id of the stand-in


@lru_cache(maxsize=4)  # making one stops every thread for a good part of a second
def _copy_with_stand_ins(
    tokenizer: "PreTrainedTokenizerBase",
    added_count: int,
    control_tokens: tuple[tuple[int, AddedToken], ...],
) -> _StandInTokenizer:
    """`added_count` is only for the cache, since a tokenizer can gain tokens."""
    backend = plain_backend(tokenizer)
    backend.add_special_tokens([_renamed(token, token.content) for _, token in control_tokens])
    backend.encode_special_tokens = True
    backend.add_tokens([_renamed(token, _stand_in(id)) for id, token in control_tokens])
    control_ids = {backend.token_to_id(_stand_in(id)): id for id, _ in control_tokens}
    return _StandInTokenizer(backend, control_ids)


def _renamed(token: AddedToken, content: str) -> AddedToken:
    return AddedToken(
        content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )


def _stand_in(id: int) -> str:
    return f"{_STAND_IN_PREFIX}{id:08}"


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, so that `split` keeps the tokens. With none, it never matches."""
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
