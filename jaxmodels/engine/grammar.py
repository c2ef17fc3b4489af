"""Constrained decoding: which tokens keep a reply within a JSON schema, or make it a tool call."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from jaxmodels.engine.matcher import LocalMatcher, Matcher, SchemaError, Vocabulary
from jaxmodels.engine.options import Options
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.conversation import function_of
from jaxmodels.text.replies import example_call
from jaxmodels.text.special_tokens import SpecialTokens

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# As `json.dumps` writes. Given free white space, a model may never write anything else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows a schema by recursion, and overflowing its stack would end the process. It
# also takes time and memory that grow with the square of a pattern, or of an object's properties.
MOST_SUBSCHEMAS = 1000
LONGEST_SCHEMA = 100_000
LONGEST_PATTERN = 2000


def has_grammar(options: Options) -> bool:
    return options.tool_choice not in ("auto", "none") or options.json_schema is not None


def grammar_for(tokenizer: Any, chat: ChatPrompt | None, options: Options) -> str | None:
    """In llguidance's dialect of Lark. None if the options leave the reply free."""
    if not has_grammar(options):
        return None
    tools = {
        function_of(t)["name"]: function_of(t) for t in (chat and chat.conversation.tools) or ()
    }
    choice, schema = options.tool_choice, options.json_schema
    must_call = choice not in ("auto", "none")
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
    """A grammar, and how far one reply has come in it.

    Without a `matcher` that is already at the grammar's start, `compile` makes one.
    """

    def __init__(self, grammar: str, vocab_size: int, matcher: Matcher | None = None) -> None:
        self.grammar, self.vocab_size, self._matcher = grammar, vocab_size, matcher

    def compile(self, tokenizer: Any) -> Matcher:
        if self._matcher is None:
            trie = _cached_trie(*_vocabulary_key(tokenizer, self.vocab_size))
            self._matcher = LocalMatcher(trie, self.grammar)
        return self._matcher

    def started(self, tokenizer: Any) -> "Constraint":
        """A copy for one reply to advance."""
        return Constraint(self.grammar, self.vocab_size, self.compile(tokenizer).copy())

    def allowed(self, eos_ids: Sequence[int]) -> np.ndarray:
        """A bit for each token that may come next, lowest first. The reply ends at `eos_ids`."""
        assert self._matcher is not None
        position = self._matcher.position
        if position.failure is not None:
            raise SchemaError(f"The JSON schema can't be followed to its end: {position.failure}")
        bits = np.frombuffer(position.allowed, np.uint8).copy()
        for id in eos_ids:
            byte, bit = divmod(id, 8)
            bits[byte] = bits[byte] & (255 - (1 << bit)) | position.can_end << bit
        return bits[: -(-self.vocab_size // 8)]

    def advance(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        assert self._matcher is not None
        self._matcher.advance(token)
        return self._matcher.position.is_complete


def vocabulary_of(tokenizer: Any, vocab_size: int) -> Vocabulary:
    backend, size, eos_id = _vocabulary_key(tokenizer, vocab_size)
    return Vocabulary(backend.to_str(), size, eos_id)


def _vocabulary_key(tokenizer: Any, vocab_size: int) -> tuple[Tokenizer, int, int | None]:
    return tokenizer.backend_tokenizer, max(len(tokenizer), vocab_size), tokenizer.eos_token_id


@lru_cache(maxsize=2)
def _cached_trie(backend: Tokenizer, size: int, eos_id: int | None) -> "LLTokenizer":
    return Vocabulary(backend.to_str(), size, eos_id).trie()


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
    if len(text) > LONGEST_SCHEMA:
        raise SchemaError(_over_limit(f"{len(text):,} characters", LONGEST_SCHEMA))
    _check_size(schema)
    return f"%json {text}"


def _check_size(schema: Mapping[str, Any]) -> None:
    """Every object counts as a subschema, since a $ref may point anywhere."""
    subschemas = 0
    pending: list[object] = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list | tuple):
            pending += value
        if not isinstance(value, Mapping):
            continue
        pending += value.values()
        subschemas += 1
        if isinstance(properties := value.get("properties"), Mapping):
            subschemas += sum(isinstance(subschema, bool) for subschema in properties.values())
        patterns = [value.get("pattern")]
        if isinstance(by_pattern := value.get("patternProperties"), Mapping):
            patterns += by_pattern
        for pattern in patterns:
            if isinstance(pattern, str) and len(pattern) > LONGEST_PATTERN:
                what = f"a pattern of {len(pattern):,} characters"
                raise SchemaError(_over_limit(what, LONGEST_PATTERN))
    if subschemas > MOST_SUBSCHEMAS:
        raise SchemaError(_over_limit(f"{subschemas:,} subschemas", MOST_SUBSCHEMAS))


def _over_limit(what: str, limit: int) -> str:
    return f"A JSON schema has {what}, and the limit is {limit:,}. Simplify it."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
