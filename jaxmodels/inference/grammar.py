"""Constrained decoding: which tokens keep a reply within a JSON schema, or make it a tool call."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.inference.options import Options
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.conversation import function_of
from jaxmodels.text.replies import example_call
from jaxmodels.text.special_tokens import SpecialTokens

# As `json.dumps` writes. Given free white space, a model may never write anything else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows a schema by recursion, and overflowing its stack would end the process.
_MOST_OBJECTS, _MOST_CHARACTERS = 1000, 100_000


class SchemaError(JaxModelsError):
    """A schema can't be followed. That may show only in the middle of a reply."""


def grammar_for(tokenizer: Any, chat: ChatPrompt | None, options: Options) -> str | None:
    """In llguidance's dialect of Lark. None if the options leave the reply free."""
    tools = {
        function_of(t)["name"]: function_of(t) for t in (chat and chat.conversation.tools) or ()
    }
    choice, schema = options.tool_choice, options.json_schema
    must_call = choice not in ("auto", "none")
    if not must_call and schema is None:
        return None
    what = "tool_choice" if must_call else "json_schema"
    if tokenizer is None:
        raise JaxModelsError(f"{what} is about text, so the Generator needs a tokenizer.")
    if options.sampling.min_new_tokens or (chat and chat.continued):
        raise JaxModelsError(
            f"{what} decides where a reply begins and ends, so it can't go with min_new_tokens or "
            "with a message to continue."
        )
    if must_call and not tools:
        raise JaxModelsError("tool_choice needs a conversation with tools.")
    if choice not in ("auto", "none", "required", *tools):
        raise JaxModelsError(
            unknown("The tool_choice", choice, ["auto", "none", "required", *tools])
        )
    chosen = [tools[choice]] if must_call and choice != "required" else [*tools.values()]
    replies = _calls(tokenizer, chat, chosen) if chat and chosen else []
    replies += [] if must_call or schema is None else [_json(schema)]
    return "start: " + " | ".join(replies)


class Constraint:
    """A grammar, and how far one reply has come in it."""

    def __init__(self, grammar: str, vocab_size: int) -> None:
        self.grammar, self.vocab_size = grammar, vocab_size
        self._matcher: Any = None

    def __reduce__(self) -> tuple:
        return Constraint, (self.grammar, self.vocab_size)

    def compile(self, tokenizer: Any) -> None:
        trie = token_trie(tokenizer, self.vocab_size)
        from llguidance import LLMatcher

        self._matcher = LLMatcher(trie, self.grammar, log_level=0)
        self._matcher.compute_bitmask()  # a schema that nothing fits fails only here
        self._require_sound("This JSON schema can't be followed")

    def started(self, tokenizer: Any) -> "Constraint":
        """A copy for one reply to advance."""
        if self._matcher is None:
            self.compile(tokenizer)
        own = Constraint(self.grammar, self.vocab_size)
        own._matcher = self._matcher.deep_copy()
        return own

    def allowed(self, eos_ids: Sequence[int]) -> np.ndarray:
        """A bit for each token that may come next, lowest first. The reply ends at `eos_ids`."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        self._require_sound("The JSON schema couldn't be followed to its end")
        can_end = self._matcher.is_accepting()
        for id in eos_ids:
            bits[id // 8] = bits[id // 8] & (255 - (1 << id % 8)) | can_end << id % 8
        return bits[: -(-self.vocab_size // 8)]

    def advance(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        self._matcher.consume_token(token)
        self._require_sound("The JSON schema couldn't be followed to its end")
        return self._matcher.is_stopped()

    def _require_sound(self, failure: str) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise SchemaError(f"{failure}: {reason:.300}")


def token_trie(tokenizer: Any, vocab_size: int) -> Any:
    """llguidance's view of a tokenizer, which also has each token's bytes."""
    return _token_trie(
        tokenizer.backend_tokenizer, max(len(tokenizer), vocab_size), tokenizer.eos_token_id
    )


@lru_cache(maxsize=2)  # it takes about a second
def _token_trie(backend: Any, size: int, eos: int | None) -> Any:
    try:
        from llguidance import LLTokenizer
    except ImportError:
        raise JaxModelsError(
            "json_schema and tool_choice need llguidance. Install jaxmodels' serve extra."
        ) from None
    plain = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    if (decoder := plain["decoder"] or {}).get(
        "type"
    ) == "Metaspace":  # it knows only this spelling
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        plain["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    try:
        return LLTokenizer(json.dumps(plain), n_vocab=size, eos_token=eos)
    except ValueError as error:
        raise JaxModelsError(f"llguidance can't read this tokenizer: {error}") from None


def _calls(tokenizer: Any, chat: ChatPrompt, tools: list[Mapping[str, Any]]) -> list[str]:
    """For each tool, one call of it as the chat template would write that."""
    if (example := example_call(tokenizer, chat.conversation)) is None:
        raise JaxModelsError(
            "This chat template doesn't write tool calls as JSON, so they can't be constrained."
        )
    tokens = SpecialTokens(tokenizer)

    def literal(text: str) -> str:
        parts = tokens.added.split(text)  # with the added tokens at the odd places
        rules = (f"<[{tokens.ids[p]}]>" if i % 2 else _quoted(p) for i, p in enumerate(parts) if p)
        return " ".join(rules)

    def call(tool: Mapping[str, Any]) -> str:
        if not isinstance(parameters := tool.get("parameters") or {"properties": {}}, Mapping):
            raise JaxModelsError(
                f"The parameters of the tool {tool['name']} must be a JSON schema."
            )
        is_open = "properties" not in parameters
        arguments = _json({"type": "object", "additionalProperties": is_open, **parameters})
        variables = {
            "name": _quoted(tool["name"]),
            "arguments": arguments,
            "id": "/[a-zA-Z0-9]{9}/",
        }
        return " ".join(variables[p] if i % 2 else literal(p) for i, p in enumerate(example))

    return list(map(call, tools))


def _json(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps({"x-guidance": _SPACING, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"A JSON schema must hold only JSON values: {error}.") from None
    if text.count("{") > _MOST_OBJECTS or len(text) > _MOST_CHARACTERS:
        raise SchemaError(
            f"A JSON schema can have at most {_MOST_OBJECTS:,} objects and {_MOST_CHARACTERS:,} "
            "characters. Simplify it."
        )
    return f"%json {text}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
