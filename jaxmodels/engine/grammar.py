"""Constrained decoding: which tokens keep a reply within a JSON schema, or make it a tool call.

`grammar_for` writes the grammar that a request's options ask for. A `Constraint` follows it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from jaxmodels.engine.matcher import LocalMatcher, Matcher, SchemaError, Vocabulary
from jaxmodels.engine.options import Options
from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.conversation import function_of
from jaxmodels.text.replies import example_call
from jaxmodels.text.special_tokens import SpecialTokens

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerBase

Schema = Mapping[str, Json]

# As `json.dumps` writes. Given free white space, a model may never write anything else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows a schema by recursion, and overflowing its stack would end the process. It
# also takes time and memory that grow with the square of a pattern, or of an object's properties.
MOST_SUBSCHEMAS = 1000
LONGEST_SCHEMA = 100_000
LONGEST_PATTERN = 2000


def has_grammar(options: Options) -> bool:
    return _must_call_a_tool(options) or options.json_schema is not None


def grammar_for(
    tokenizer: "PreTrainedTokenizerBase | None", chat: ChatPrompt | None, options: Options
) -> str | None:
    """In llguidance's dialect of Lark. None if the options leave the reply free."""
    if not has_grammar(options):
        return None
    must_call = _must_call_a_tool(options)
    if tokenizer is None:
        option = "tool_choice" if must_call else "json_schema"
        raise JaxModelsError(f"{option} is about text, so the Generator needs a tokenizer.")
    if options.sampling.min_new_tokens or (chat is not None and chat.continued):
        subject = "A required tool call" if must_call else "A JSON schema"
        raise JaxModelsError(
            f"{subject} decides where a reply begins and ends, so it can't go with a minimum "
            "number of tokens or with a message to continue."
        )

    replies = []
    tools = _callable_tools(chat, options)
    if chat is not None and tools:
        replies += _call_rules(tokenizer, chat, tools)
    if not must_call and options.json_schema is not None:
        replies.append(_json_rule(options.json_schema))
    return "start: " + " | ".join(replies)


class Constraint:
    """A grammar, and how far one reply has come in it.

    Without a `matcher` that is already at the grammar's start, `compile` makes one.
    """

    def __init__(self, grammar: str, vocab_size: int, matcher: Matcher | None = None) -> None:
        self.grammar = grammar
        self.vocab_size = vocab_size
        self._matcher = matcher

    def compile(self, tokenizer: "PreTrainedTokenizerBase") -> Matcher:
        if self._matcher is None:
            trie = _cached_trie(*_vocabulary_key(tokenizer, self.vocab_size))
            self._matcher = LocalMatcher(trie, self.grammar)
        return self._matcher

    def started(self, tokenizer: "PreTrainedTokenizerBase") -> "Constraint":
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
            if position.can_end:
                bits[byte] |= 1 << bit
            else:
                bits[byte] &= 0xFF ^ (1 << bit)
        return bits[: -(-self.vocab_size // 8)]

    def advance(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        assert self._matcher is not None
        self._matcher.advance(token)
        return self._matcher.position.is_complete


def vocabulary_of(tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> Vocabulary:
    backend, size, eos_id = _vocabulary_key(tokenizer, vocab_size)
    return Vocabulary(backend.to_str(), size, eos_id)


def _vocabulary_key(
    tokenizer: "PreTrainedTokenizerBase", vocab_size: int
) -> tuple[Tokenizer, int, int | None]:
    return tokenizer.backend_tokenizer, max(len(tokenizer), vocab_size), tokenizer.eos_token_id


@lru_cache(maxsize=2)
def _cached_trie(backend: Tokenizer, size: int, eos_id: int | None) -> "LLTokenizer":
    return Vocabulary(backend.to_str(), size, eos_id).trie()


def _must_call_a_tool(options: Options) -> bool:
    return options.tool_choice not in ("auto", "none")


def _callable_tools(chat: ChatPrompt | None, options: Options) -> list[Schema]:
    """The functions of which `tool_choice` lets the reply call one."""
    functions = [] if chat is None else [function_of(t) for t in chat.conversation.tools or ()]
    by_name = {function["name"]: function for function in functions}
    if _must_call_a_tool(options) and not by_name:
        raise JaxModelsError("tool_choice needs a conversation with tools.")
    general_choices = "auto", "none", "required"
    if options.tool_choice in general_choices:
        return list(by_name.values())
    if options.tool_choice not in by_name:
        choices = [*general_choices, *by_name]
        raise JaxModelsError(unknown("The tool_choice", options.tool_choice, choices))
    return [by_name[options.tool_choice]]


def _call_rules(
    tokenizer: "PreTrainedTokenizerBase", chat: ChatPrompt, tools: list[Schema]
) -> list[str]:
    """For each tool, one call of it as the chat template would write that."""
    example = example_call(tokenizer, chat.conversation)  # texts, with a variable between each two
    if example is None:
        raise JaxModelsError(
            "This chat template doesn't write tool calls as JSON, so they can't be constrained."
        )
    special_tokens = SpecialTokens(tokenizer)
    rules = []
    for tool in tools:
        variables = {
            "name": _quoted(tool["name"]),
            "arguments": _arguments_rule(tool),
            "id": "/[a-zA-Z0-9]{9}/",
        }
        pieces = [
            variables[piece] if index % 2 else _literal_rule(piece, special_tokens)
            for index, piece in enumerate(example)
        ]
        rules.append(" ".join(pieces))
    return rules


def _literal_rule(text: str, special_tokens: SpecialTokens) -> str:
    pieces = special_tokens.added.split(text)  # with the added tokens at the odd places
    return " ".join(
        f"<[{special_tokens.ids[piece]}]>" if index % 2 else _quoted(piece)
        for index, piece in enumerate(pieces)
        if piece
    )


def _arguments_rule(tool: Schema) -> str:
    parameters = tool.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping):
        raise JaxModelsError(f"The parameters of the tool {tool['name']} must be a JSON schema.")
    takes_any = "properties" not in parameters
    return _json_rule({"type": "object", "additionalProperties": takes_any, **parameters})


def _json_rule(schema: Schema) -> str:
    try:
        text = json.dumps({"x-guidance": _SPACING, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"A JSON schema must hold only JSON values: {error}.") from None
    if len(text) > LONGEST_SCHEMA:
        raise SchemaError(_over_limit(f"{len(text):,} characters", LONGEST_SCHEMA))
    _check_size(schema)
    return f"%json {text}"


def _check_size(schema: Schema) -> None:
    """Every object counts as a subschema, since a $ref may point anywhere."""
    subschemas = 0
    for subschema in _objects_in(schema):
        subschemas += 1
        properties = subschema.get("properties")
        if isinstance(properties, Mapping):  # true and false are schemas too
            subschemas += sum(isinstance(value, bool) for value in properties.values())
        _check_patterns(subschema)
    if subschemas > MOST_SUBSCHEMAS:
        raise SchemaError(_over_limit(f"{subschemas:,} subschemas", MOST_SUBSCHEMAS))


def _objects_in(schema: Schema) -> Iterator[Schema]:
    unvisited: list[Json] = [schema]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list | tuple):
            unvisited += value
        elif isinstance(value, Mapping):
            unvisited += value.values()
            yield value


def _check_patterns(subschema: Schema) -> None:
    patterns = [subschema.get("pattern")]
    by_pattern = subschema.get("patternProperties")
    if isinstance(by_pattern, Mapping):
        patterns += by_pattern
    for pattern in patterns:
        if isinstance(pattern, str) and len(pattern) > LONGEST_PATTERN:
            what = f"a pattern of {len(pattern):,} characters"
            raise SchemaError(_over_limit(what, LONGEST_PATTERN))


def _over_limit(what: str, limit: int) -> str:
    return f"A JSON schema has {what}, and the limit is {limit:,}. Simplify it."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
