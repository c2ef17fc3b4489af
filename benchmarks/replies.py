"""What parsing a chat's reply costs, as a share of the time that serving its tokens takes.

    python -m benchmarks.replies [--weights int8]

Two engines' worth of work would differ by less than their noise. So this times the two apart: a
full batch of SmolLM2-135M for each token, and then the parser alone on replies that think and call.
"""

import argparse
import statistics
import time

import jaxmodels as jm
from benchmarks.engines import precision
from benchmarks.speed import SMOL, questions
from jaxmodels.engine.chat_reply import ChatReply
from jaxmodels.engine.engine import requests_of
from jaxmodels.text.decoding import IncrementalDecoder

BATCH, NEW_TOKENS, ROUNDS = 16, 64, 5
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}CALL{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CALLS = {
    "JSON": "<tool_call>{{ c.function | tojson }}</tool_call>",
    "tags": "<function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>",
}
TOOLS = [{"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}]


def seconds_to_serve_a_token(engine):
    """While every request of a full batch is decoding, when tokens come fastest."""
    for question in questions()[:BATCH]:
        engine.add(question, max_new_tokens=NEW_TOKENS, eos_token_id=[])
    times = []
    while engine.is_busy:
        start = time.perf_counter()
        if len(engine.step()) == BATCH:
            times.append(time.perf_counter() - start)
    return statistics.median(times) / BATCH


def seconds_to_parse_a_token(engine, call, **options):
    tokenizer, words = engine.tokenizer, "\n".join(questions()[:20])
    tokenizer.chat_template = TEMPLATE.replace("CALL", call)
    question = [{"role": "user", "content": "?"}]
    calls = [{"function": {"name": "write", "arguments": {"text": words}}}]
    answer = {
        "role": "assistant",
        "reasoning_content": words,
        "content": words,
        "tool_calls": calls,
    }
    (request,) = requests_of(engine).prepare([question], {"tools": TOOLS, **options})
    whole = tokenizer.apply_chat_template([*question, answer], tools=TOOLS)["input_ids"]
    decoder = IncrementalDecoder(tokenizer, [])
    tokens = [(id, decoder.add(id)) for id in whole[len(request.prompt.ids) : -2]]

    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        reply, length = ChatReply(tokenizer, request), 0
        for id, text in tokens:
            length += len(text)
            reply.add(id, text)
            reply.settle(length)
            reply.parser.take_pieces()
        reply.finish(length, "")
        message = reply.parser.message()
        times.append(time.perf_counter() - start)
    assert message["tool_calls"][0]["function"] == calls[0]["function"]
    return statistics.median(times) / len(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", default="int8", choices=["float32", "int8", "int4"])
    model = jm.load(SMOL, **precision(parser.parse_args().weights), progress=False)
    engine = jm.Engine(model, jm.load_tokenizer(SMOL), batch_size=BATCH, cache_tokens=4096)
    serving = seconds_to_serve_a_token(engine)
    print(f"Serving takes {serving * 1e6:,.0f} µs a token.\n")
    print("| calls | stop strings | µs a token | share |\n| --- | --- | --- | --- |")
    for name, call in CALLS.items():
        for stops in (None, "Observation:"):
            parsing = seconds_to_parse_a_token(engine, call, stop_strings=stops)
            cells = [
                name,
                "yes" if stops else "no",
                f"{parsing * 1e6:.1f}",
                f"{parsing / serving:.2%}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
