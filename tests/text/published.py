"""The chat templates that the installed trl ships, each with a made-up tokenizer."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers

from tests.text.templates import user

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# One of each way to write a reply.
KINDS = [
    *("qwen3", "qwen3_6", "qwen3_coder_v2", "llama3_2", "mistral_7b_v0_3", "mistral_large_4"),
    *("gptoss", "muse_spark", "inkling", "gemma4_v5", "glm4moe", "glm5_3_training", "laguna"),
    *("lfm2_2_5", "lfm2_2_5_v4", "olmo3_instruct", "minicpm5", "deepseekv4_1_flash"),
]

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'+~]+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(
    r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>|\uff5cDSML\uff5c"
)


@cache
def tokenizer_of(name, tags="tokens"):
    """Of bytes. Its template's tags are "tokens" as is usual, all "special", or plain "text"."""
    template = (FOLDER / f"{name}.jinja").read_text()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    if tags != "text":
        special = [tag for tag in _SPECIAL.findall(template) if "DSML" not in tag]
        backend.add_special_tokens(sorted({*special, "<|constrain|>", "<|tool_call|>"}))
        add = backend.add_special_tokens if tags == "special" else backend.add_tokens
        add(sorted(set(_ADDED.findall(template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def tool(name, strict=None, **properties):
    described = {key: {"description": "It.", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": [*properties][:1]}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def call(name, id="abcde1234", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


QUESTION = [user("Is it warm?")]


def written(tokenizer, answer, tools, **variables):
    """What the template adds to its prompt, by transformers. None if it doesn't just add."""
    fields = {
        key: answer["reasoning_content"]
        for key in ("thinking", "reasoning")
        if "reasoning_content" in answer
    }
    options = {"tools": tools, "tokenize": False, **variables}
    try:
        prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
        text = tokenizer.apply_chat_template([*QUESTION, answer | fields], **options)
    except Exception:
        return None
    return text.removeprefix(prompt) if text.startswith(prompt) else None
