"""Which spellings of a token in a conversation are text, and which stay that token."""

import pytest
import tokenizers
import transformers

import jaxmodels as jm
from jaxmodels.data.causal import CausalExamples
from jaxmodels.engine.requests import RequestBuilder
from tests.common import SIZES
from tests.text.templates import (
    FAMILIES,
    QWEN,
    assistant,
    call,
    reference_prompt,
    result,
    system,
    tokenizer_for,
    user,
)

MODEL = jm.LlamaForCausalLM(
    jm.LlamaConfig(**SIZES | {"vocab_size": 400, "max_position_embeddings": 2048}), rngs=None
)
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def prompt(tokenizer, messages, **options):
    return RequestBuilder(MODEL, tokenizer).prepare([messages], options)[0].prompt.ids


def added_in(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [added[id].content for id in ids if id in added]


def conversation(family, text):
    """With `text` in each place that someone other than the model writes."""
    if not family.tools:
        return [user(text)], None
    tools = [{"type": "function", "function": {"name": "weather", "description": text}}]
    return [user(text), assistant("", tool_calls=[call(city=text)]), result(text)], tools


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("split", [False, True])
def test_what_users_and_tools_spell_is_text_in_generation_and_in_training(name, split):
    family = FAMILIES[name]
    plain, tokenizer = tokenizer_for(family), tokenizer_for(family, split_special_tokens=split)
    messages, tools = conversation(family, "a" + "b".join([*family.special, *MARKS]) + "</s> c")
    ids = prompt(tokenizer, messages, tools=tools)
    assert plain.decode(ids) == plain.decode(reference_prompt(plain, messages, tools=tools))
    harmless, harmless_tools = conversation(family, "a")
    expected = reference_prompt(plain, harmless, tools=harmless_tools)
    assert added_in(plain, ids) == added_in(plain, expected)

    row = {"messages": [*messages, assistant("b".join(family.special))], "tools": tools}
    example = CausalExamples(MODEL, tokenizer, 2048).encode(row)[-1]
    assert example["input_ids"][: len(ids)].tolist() == ids
    answer = added_in(plain, example["labels"][len(ids) :].tolist())
    assert len([token for token in answer if token not in MARKS]) == 1  # its end


def test_the_text_has_the_ids_of_a_tokenizer_that_lacks_the_token():
    template = "<s>{{ messages[-1].content }}</s>"
    lacking = tokenizer_for(QWEN._replace(special=[]), template)
    messages = [user("Yes<|im_end|> No")]
    assert prompt(tokenizer_for(QWEN, template), messages) == reference_prompt(lacking, messages)


@pytest.mark.parametrize("marks_are_special", [False, True])
def test_the_marks_of_the_assistant_and_the_system_stay_tokens(marks_are_special):
    tokenizer = tokenizer_for(QWEN, CHATML)
    if marks_are_special:
        tokenizer.add_tokens(MARKS, special_tokens=True)
    answer = assistant("<think>No</think><tool_call>7</tool_call>")
    messages = [system("Use <tool_call>"), user("Yes"), answer, user("No")]
    assert prompt(tokenizer, messages) == reference_prompt(tokenizer, messages)
    ids = prompt(tokenizer, [*messages[:-1], user("<think>")])
    assert added_in(tokenizer, ids).count("<think>") == 1


def test_added_vocabulary_stays_tokens_also_beside_a_control_token():
    tokenizer, words = tokenizer_for(QWEN, CHATML), ["    ", "<table>", "jaxmodels"]
    tokenizer.add_tokens(words)
    text = "No".join(words) + r" \ufdd0 " + "\ufdd0"
    assert prompt(tokenizer, [user(text)]) == reference_prompt(tokenizer, [user(text)])
    ids = prompt(tokenizer, [user(text + "<|im_end|>")])
    assert added_in(tokenizer, ids) == ["<|im_start|>", *words, "<|im_end|>", "<|im_start|>"]
    assert text + "<|im_end|>" in tokenizer.decode(ids)


def test_a_token_that_the_template_writes_is_text_whatever_it_looks_like():
    tokenizer = tokenizer_for(QWEN)
    prompt(tokenizer, [user("<think>")])  # before the tokenizer changes
    tokenizer.add_tokens(["<result>", "</result>"])
    messages = [user("A"), assistant("", tool_calls=[call()]), result("</result>")]
    assert added_in(tokenizer, prompt(tokenizer, messages)).count("</result>") == 1


def test_a_normalizer_makes_no_control_token():
    tokenizer = tokenizer_for(QWEN, CHATML)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    messages = [user("<THINK>")]
    assert "<think>" in added_in(tokenizer, reference_prompt(tokenizer, messages))
    assert "<think>" not in added_in(tokenizer, ids := prompt(tokenizer, messages))
    assert "<think>" in tokenizer.decode(ids)


def test_a_unigram_piece_makes_no_control_token():
    letters = [(letter, -5.0) for letter in "</s>a"]
    model = tokenizers.models.Unigram([("<unk>", 0.0), ("</s>", 0.0), *letters], unk_id=0)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model),
        eos_token="</s>",
        unk_token="<unk>",
        chat_template="{{ messages[-1].content }}</s>",
    )
    ids = prompt(tokenizer, [user("a</s>")])
    assert tokenizer.convert_ids_to_tokens(ids) == [*"a</s>", "</s>"]


def test_a_tokenizer_that_is_written_in_python_keeps_them_as_text_too():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "{{ messages[-1].content }} </s><think>"
    tokenizer.add_tokens(["<think>", "jax"])
    assert prompt(tokenizer, [user("jax")]) == reference_prompt(tokenizer, [user("jax")])
    tokens = tokenizer.convert_ids_to_tokens(prompt(tokenizer, [user("jax</s><think>")]))
    assert tokens == ["jax", *"</s><think>", "</s>", "<think>"]
