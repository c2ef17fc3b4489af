"""Log-probabilities in the two forms that OpenAI's API has, with each token spelt out."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxmodels.errors import JsonObject

Spell = Callable[[int], bytes]  # from a token's id to its bytes

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity


class ScoredToken(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top_logprobs: dict[int, float]  # of the likeliest ids at its position


def scored_tokens(
    ids: list[int], logprobs: list[float] | None, top_logprobs: list[dict[int, float]] | None
) -> list[ScoredToken]:
    """Empty if log-probabilities weren't asked for."""
    if not logprobs:
        return []
    tops = top_logprobs or [{}] * len(ids)
    return [ScoredToken(*fields) for fields in zip(ids, logprobs, tops, strict=False)]


def chat_logprobs(spell: Spell, tokens: list[ScoredToken], eos_ids: Collection[int]) -> JsonObject:
    """The token that ends the turn is left out."""

    def entry(id: int, logprob: float | None) -> JsonObject:
        data = spell(id)
        return {"token": _as_text(data), "logprob": _finite(logprob), "bytes": list(data)}

    content = []
    for token in tokens:
        if token.id not in eos_ids:
            top = [entry(id, logprob) for id, logprob in token.top_logprobs.items()]
            content.append(entry(token.id, token.logprob) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


def completion_logprobs(
    spell: Spell, tokens: list[ScoredToken], text: str, start: int
) -> JsonObject:
    """For tokens that spell `text`, which has `start` characters before it."""

    def likeliest(token: ScoredToken) -> dict[str, float | None] | None:
        if token.logprob is None:
            return None
        with_chosen = token.top_logprobs | {token.id: token.logprob}
        return {_as_text(spell(id)): _finite(logprob) for id, logprob in with_chosen.items()}

    spellings = [spell(token.id) for token in tokens]
    return {
        "tokens": [_as_text(spelling) for spelling in spellings],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [likeliest(token) for token in tokens],
        "text_offset": _character_offsets(spellings, text, start),
    }


def _character_offsets(spellings: list[bytes], text: str, start: int) -> list[int]:
    """Where each token begins in `text`, counting from `start`."""
    data = text.encode()
    offsets = []
    byte_offset = 0
    character_offset = start
    for spelling in spellings:
        offsets.append(character_offset)
        # A text lacks some special tokens, and may lack the space with which its first one begins.
        if data.startswith(spelling, byte_offset):
            written = spelling
        elif data.startswith(spelling[1:], byte_offset):
            written = spelling[1:]
        else:
            written = b""
        byte_offset += len(written)
        character_offset += sum(not _continues_a_character(byte) for byte in written)
    return offsets


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80  # in UTF-8


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def _as_text(data: bytes) -> str:
    """A token may be only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
