"""Log-probabilities in the two forms that OpenAI's API has, with each token spelt out."""

from collections.abc import Callable
from typing import Any

from jaxmodels.engine.completion import Completion, Update
from jaxmodels.engine.options import Options

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity

# An id, its log-probability, and those of the likeliest ids. A prompt's first token has neither.
Scored = tuple[int, float | None, dict[int, float] | None]


def scored(ids: list[int], logprobs: list[float] | None, top: list[dict] | None) -> list[Scored]:
    return list(zip(ids, logprobs or (), top or [{}] * len(ids), strict=False))


def chat_logprobs(
    spell: Callable[[int], bytes], options: Options, result: Completion | Update
) -> Any:
    """Without the token that ends the turn."""

    def entry(id: int, logprob: Any) -> dict[str, Any]:
        data = spell(id)
        return {"token": _text(data), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    content = [
        entry(id, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for id, logprob, top in scored(result.token_ids, result.logprobs, result.top_logprobs)
        if id not in options.sampling.eos_token_id
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    spell: Callable[[int], bytes], tokens: list[Scored], text: str, start: int
) -> dict[str, Any]:
    """For tokens that spell `text`, which has `start` characters before it."""

    def likeliest(id: int, logprob: Any, top: Any) -> dict[str, float] | None:
        own = None if logprob is None else top | {id: logprob}
        return own and {_text(spell(id)): max(value, _IMPOSSIBLE) for id, value in own.items()}

    data, at, offsets = text.encode(), 0, []
    for id, _, _ in tokens:
        offsets.append(start)
        # A text lacks some special tokens, and may lack the space with which its first one begins.
        spellings = (each for each in (spell(id), spell(id)[1:]) if data.startswith(each, at))
        found = next(spellings, b"")
        at, start = at + len(found), start + sum(byte & 0xC0 != 0x80 for byte in found)
    return {
        "tokens": [_text(spell(id)) for id, _, _ in tokens],
        "token_logprobs": [value and max(value, _IMPOSSIBLE) for _, value, _ in tokens],
        "top_logprobs": [likeliest(*each) for each in tokens],
        "text_offset": offsets,
    }


def _text(data: bytes) -> str:
    """A token may be only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
