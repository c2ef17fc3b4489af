"""Chat templates with the habits of well-known ones, and by hand, what each makes of an answer."""

import json
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import tokenizers
import transformers


class Family(NamedTuple):
    template: str
    special: list[str]
    answer: Callable  # from a message to the text that should be learned for it
    spaces: str = "bytes"  # as in GPT-2; "lines" keeps newlines together; "marked" is SentencePiece
    content_with_calls: bool = True
    tools: bool = True


def calls_in(message, key="arguments"):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [{"name": each["name"], key: each["arguments"]} for each in functions]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


# Writes the date, trims, puts tools in the first question, and ends a bare call in its own way.
LLAMA = Family(
    r"""{{ bos_token }}<|head|>system<|/head|>{{ '\n\nToday: ' + strftime_now('%d %b %Y') + '\n' }}
{%- if messages[0].role == 'system' %}
  {{- messages[0].content | trim }}{% set messages = messages[1:] %}
{%- endif %}<|eot|>
{%- for m in messages %}
  {{- '<|head|>' + m.role + '<|/head|>\n\n' }}
  {%- if 'tool_calls' in m %}
    {%- for c in m.tool_calls %}
      {{- {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}
      {{- '' if loop.last else '; ' }}
    {%- endfor %}<|eom|>
  {%- elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>
  {%- else %}
    {%- if loop.first and tools %}{{ tools | tojson(indent=2) + '\n' }}{% endif %}
    {{- m.content | trim }}<|eot|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}""",
    ["<|head|>", "<|/head|>", "<|eot|>", "<|eom|>"],
    lambda m: (
        "; ".join(map(dumps, calls_in(m, "parameters"))) + "<|eom|>"
        if calls_in(m)
        else m["content"].strip() + "<|eot|>"
    ),
    spaces="lines",
    content_with_calls=False,
)

# Has the system text only in a question that is the last message, and tools before the latest.
MISTRAL = Family(
    r"""{{ bos_token }}
{%- set latest = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- if tools and m is sameas latest %}[TOOLS] {{ tools | tojson }}[/TOOLS]{% endif %}
    {{- '[INST] ' }}
    {%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}
    {{- m.content }}[/INST]
  {%- elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]
  {%- elif m.role == 'assistant' %}
    {%- if m.content %}{{ ' ' + m.content | trim }}{% endif %}
    {%- if m.tool_calls %}[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}
    {%- endif %}{{ eos_token }}
  {%- endif %}
{%- endfor %}""",
    ["[INST]", "[/INST]", "[TOOLS]", "[/TOOLS]", "[RESULT]", "[/RESULT]", "[CALLS]"],
    lambda m: (
        (" " + m["content"].strip() if m["content"] else "")
        + (f"[CALLS] {dumps(calls_in(m))}" if calls_in(m) else "")
        + "</s>"
    ),
    spaces="marked",
)

# Forgets the reasoning before the latest question, and gives the last turn an empty thought.
QWEN = Family(
    r"""{%- set state = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.asked = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set parts = m.content.split('</think>') %}
    {%- set thought = m.reasoning_content or (parts[:-1] | join).replace('<think>', '') %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index > state.asked and (thought or loop.last) %}
      {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') }}
    {%- for c in m.tool_calls %}{{ '<tool_call>\n' + c.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<result>' + m.content + '</result>' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
  {%- endif %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""",
    ["<|im_start|>", "<|im_end|>"],
    lambda m: (
        "<think>\n{}\n</think>\n\n".format(m.get("reasoning_content", "").strip("\n"))
        + m["content"].lstrip("\n")
        + "".join(f"<tool_call>\n{dumps(call)}\n</tool_call>" for call in calls_in(m))
        + "<|im_end|>"
    ),
)
# The same, with a prompt that opens the thought.
OPENS = (
    QWEN.template + r"{{ '<think>\n' if add_generation_prompt and enable_thinking is not false }}"
)

# Folds the system text into the first question, renames the assistant, and knows no tools.
GEMMA = Family(
    r"""{{ bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns') }}{% endif %}
  {{- '<turn>' + m.role.replace('assistant', 'model') + '\n' + (system if loop.first else '') }}
  {{- m.content | trim + '</turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}""",
    ["<turn>", "</turn>"],
    lambda m: m["content"].strip() + "</turn>",
    spaces="marked",
    tools=False,
)

# Makes up a system text, takes documents, and lists its calls after a special token.
GRANITE = Family(
    r"""{%- if messages[0].role != 'system' %}
  {{- '<|role|>system<|/role|>It is ' + strftime_now('%B %d, %Y') + '.<|end|>\n' }}
{%- endif %}
{%- if tools %}{{ '<|role|>tools<|/role|>' + tools | tojson(indent=1) + '<|end|>\n' }}{% endif %}
{%- if documents %}{{ '<|role|>documents<|/role|>' + documents | tojson + '<|end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|role|>' + m.role + '<|/role|>' + m.content }}
  {%- if m.tool_calls %}<|call|>{{ m.tool_calls | map(attribute='function') | list | tojson }}
  {%- endif %}{{ '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant<|/role|>{% endif %}""",
    ["<|role|>", "<|/role|>", "<|end|>", "<|call|>"],
    lambda m: m["content"] + (f"<|call|>{dumps(calls_in(m))}" if calls_in(m) else "") + "<|end|>",
)

FAMILIES = {"llama": LLAMA, "mistral": MISTRAL, "qwen": QWEN, "gemma": GEMMA, "granite": GRANITE}
WORDS = ["Yes", "No", "assistant", "model", "user", "é日", "7", '"', "{", " ", " ", "\n", "\n\n"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def tokenizer_for(family, template=None, **options):
    backend = tokenizers.Tokenizer.from_str(_trained(family.spaces))
    backend.add_special_tokens(family.special)
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template or family.template,
        **options,
    )


def closing_with_eos(tokenizer):
    """Gives the tokenizer a post-processor that writes `<s> ... </s>`."""
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>",
        special_tokens=[("<s>", tokenizer.bos_token_id), ("</s>", tokenizer.eos_token_id)],
    )
    return tokenizer


@cache
def _trained(spaces):
    """With merges, so that tokens can span the join between a prompt and its answer."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if spaces != "marked":
        steps = [tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)]
        if spaces == "lines":
            steps.insert(0, tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), *"\né日"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 60,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([a + b for a in WORDS for b in WORDS], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return backend.to_str()


def system(content, **more):
    return {"role": "system", "content": content, **more}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content, **more):
    return {"role": "tool", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def spelled(tokenizer, ids):
    """Unlike `decode`, it keeps a space at the start."""
    return tokenizer.decode([tokenizer.bos_token_id, *ids]).removeprefix(tokenizer.bos_token)


def reference_prompt(tokenizer, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]
