"""Tool calls that a grammar forces, and content that streams beside calls, for each template."""

import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.engine.sequence import Sequence
from jaxmodels.text.replies import ContentStream
from tests.common import SIZES
from tests.text.templates import FAMILIES, TOOLS, assistant, call, tokenizer_for, user

MODEL = jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES | {"vocab_size": 400}), rngs=None)
WITH_TOOLS = {name: family for name, family in FAMILIES.items() if family.tools}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "é"]}}, "required": ["unit"]}
TWO_TOOLS = [{"name": "weather", "parameters": UNIT}, {"name": "now"}]
TWO_TOOLS = [{"type": "function", "function": each} for each in TWO_TOOLS]


def random_reply(tokenizer, seed, **options):
    """As a model would write it that draws evenly from whatever the grammar allows."""
    (request,) = RequestBuilder(MODEL, tokenizer).prepare(
        [[user("?")]], {"tools": TWO_TOOLS} | options
    )
    rng, row = np.random.default_rng(seed), Sequence(request, tokenizer)
    while not row.finish_reason:
        allowed = np.unpackbits(row.constraint.allowed([]), bitorder="little")
        token = int(rng.choice(np.flatnonzero(allowed)))
        row.append(token)
    return row.completion()


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_required_call_is_one_that_parses_with_arguments_that_fit(name):
    tokenizer = tokenizer_for(WITH_TOOLS[name])
    valid = [("weather", {"unit": "C"}), ("weather", {"unit": "é"}), ("now", {})]
    for choice, expected in [("required", valid), ("now", valid[2:])]:
        replies = [random_reply(tokenizer, seed, tool_choice=choice) for seed in range(16)]
        found = [tuple(call["function"].values()) for each in replies for call in each.tool_calls]
        assert len(found) == 16
        assert set(map(str, found)) == set(map(str, expected))


def test_with_a_schema_and_tools_a_reply_is_either():
    tokenizer = tokenizer_for(FAMILIES["qwen"])
    replies = [random_reply(tokenizer, seed, json_schema={"const": [1]}) for seed in range(12)]
    assert {"a call" if each.tool_calls else each.text for each in replies} == {"a call", "[1]"}


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("calls", [[], [call(a=1)]], ids=["text", "call"])
def test_streamed_content_joins_to_the_messages_and_holds_no_call(name, calls):
    family = WITH_TOOLS[name]
    tokenizer, text = (
        tokenizer_for(family),
        "Yes <tool No" * (family.content_with_calls or not calls),
    )
    answer = family.answer(assistant(text, tool_calls=[{**c, "id": "abcde1234"} for c in calls]))
    *ids, end = tokenizer.encode(answer, add_special_tokens=False)
    options = {"tools": TOOLS, "eos_token_id": end}
    (request,) = RequestBuilder(MODEL, tokenizer).prepare([[user("?")]], options)
    row, stream, pieces = (
        Sequence(request, tokenizer),
        ContentStream(tokenizer, request.prompt.chat),
        [],
    )
    for token in ids:
        row.append(token)
        pieces.append(stream.add([token], row.take_update().text))
    row.append(end)
    message = row.completion().message
    assert len(message.get("tool_calls", [])) == len(calls)
    assert "".join(pieces) + stream.rest(message) == message["content"]
    assert "".join(pieces).endswith(text)
