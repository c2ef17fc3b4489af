"""Which tokens are learned, and training files as people save them."""

import json

import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.data.labels import labels_for_head
from jaxmodels.data.rows import Rows
from tests.common import SIZES, SMOL, byte_tokenizer
from tests.examples import dataset, tokenized
from tests.references import BERT_SIZES, word_tokenizer, words

BYTES, WORDS = byte_tokenizer(), word_tokenizer()
LLAMA = jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES | {"vocab_size": 49152}), rngs=None)
CHAT = [
    {"role": "system", "content": "Say Yes"},
    {"role": "user", "content": "Yes"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "No é"},
]


def bert(head, **options):
    return getattr(jm, f"BertFor{head}")(jm.BertConfig(**BERT_SIZES, **options), rngs=None)


def examples(model, tokenizer, row, max_length=None):
    return tokenized(model, tokenizer, [row], max_length)[0]


def learned(row, tokenizer=BYTES, **options):
    found = examples(LLAMA, tokenizer, row, **options)
    return [tokenizer.decode([id for id in each["labels"][1:] if id != -100]) for each in found]


def test_the_loss_covers_answers_and_their_end():
    assert learned({"text": "Hello"}) == ["Hello</s>"]
    assert learned({"text": "abcdefghijkl"}, max_length=8) == ["abcdefg", "hijkl</s>"]
    assert learned({"prompt": "2+2=", "completion": "4"}) == ["4</s>"]
    assert learned({"messages": CHAT}) == ["Yes</s>No é</s>"]
    assert learned({"prompt": CHAT[:4], "completion": CHAT[4:]}) == ["No é</s>"]
    with pytest.warns(UserWarning, match="1 of 1 rows were cut to 8 tokens"):
        assert learned({"prompt": "abc", "completion": "defghi"}, max_length=8) == ["defg"]


def test_by_default_a_row_is_kept_whole_or_refused_and_never_cut():
    model = jm.LlamaForCausalLM(jm.LlamaConfig(max_position_embeddings=2048), rngs=None)
    row = {"prompt": "a" * 1500, "completion": "b"}
    assert [len(each["input_ids"]) for each in examples(model, BYTES, row)] == [1503]
    assert dataset(model, BYTES, [row], 1, packing=True).batch(0)["input_ids"].shape == (1, 1503)
    pieces = examples(model, BYTES, {"text": "a" * 1500})
    assert [len(each["input_ids"]) for each in pieces] == [1024, 479]
    with pytest.raises(jm.JaxModelsError, match=r"Row 1 is the first.*--max-length 2048"):
        examples(model, BYTES, row | {"completion": "b" * 600})
    with pytest.raises(jm.JaxModelsError, match="longer than the 64 tokens"):
        examples(bert("SequenceClassification"), WORDS, {"text": words(70), "label": 1})


def test_rows_of_ids_show_which_ends_are_learned():
    (tokenizer := byte_tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("</s>", "<pad>")  # whose id is 0
    for labels, ends in [([5, 0, 2], {0, 2}), ([5, 0, -100], {0}), ([5, -100, -100], set())]:
        row = {"input_ids": [1, 5, 0, 2], "labels": [-100, *labels]}
        assert tokenized(LLAMA, tokenizer, [row]).turn_ends == ends


@pytest.mark.slow
@pytest.mark.hub
def test_a_template_without_markers_and_a_pad_token_that_is_the_eos():
    tokenizer = jm.load_tokenizer(SMOL)
    assert learned({"messages": CHAT[1:]}, tokenizer) == ["Yes<|im_end|>No é<|im_end|>"]
    assert learned({"prompt": "Hel", "completion": "lo"}, tokenizer) == ["lo<|im_end|>"]
    batch = dataset(LLAMA, tokenizer, [{"text": "Hi"}, {"text": "Hi there you"}], 3).batch(0)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert (batch["labels"] == tokenizer.eos_token_id).sum(axis=1).tolist() == [1, 1, 0]


def test_a_tag_goes_on_a_words_first_token():
    model = bert("TokenClassification", labels=["O", "X"])
    (example,) = examples(model, WORDS, {"tokens": ["ab", "c", "de"], "tags": ["X", "O", 1]})
    assert example["labels"].tolist() == [-100, 1, -100, 0, 1, -100, -100]


def test_an_answer_is_marked_in_the_windows_that_hold_it():
    context, model = f"{words(9)} xy z {words(9, 1)} xy z", bert("QuestionAnswering")
    row = {"question": "a b", "context": context}
    answers = {"text": ["xy z"], "answer_start": [len(context) - 4]}
    for given, windows in [
        ({"answer": "xy z"}, slice(0, -1)),
        ({"answers": answers}, slice(-1, None)),
    ]:
        found = examples(model, WORDS, row | given, max_length=20)
        spans = [e["input_ids"][e["start_positions"] : e["end_positions"] + 1] for e in found]
        texts = list(map(WORDS.decode, spans))
        assert set(texts) == {"xy z", "[CLS]"}
        assert texts.count("xy z") == texts[windows].count("xy z")


def test_masking_follows_berts_recipe_and_each_epoch_has_every_row_once():
    model = bert("MaskedLM")
    batch = dataset(model, WORDS, [{"text": words(20, seed)} for seed in range(500)], 500).batch(0)
    chosen, real = batch["labels"] != -100, batch["attention_mask"].sum() - 2 * 500
    assert chosen.sum() / real == pytest.approx(0.15, abs=0.01)
    assert (batch["input_ids"] == WORDS.mask_token_id).sum() / chosen.sum() == pytest.approx(
        0.8, abs=0.03
    )
    assert batch["labels"][chosen].min() > WORDS.mask_token_id  # no special token

    data = dataset(LLAMA, BYTES, [{"input_ids": [n, n]} for n in range(1, 8)], 3)
    first, second = np.reshape(
        [data.batch(step)["input_ids"][:, 0] for step in range(6)], (2, 9)
    ).tolist()
    assert sorted(first) == sorted(second) == [0, 0, *range(1, 8)]
    assert first != second


@pytest.mark.parametrize(
    ("values", "known", "expected"),
    [
        (["b", " a", "b"], (), ("a", "b")),
        ([10, 2.0, "1"], (), ("1", "2", "10")),
        ([True, False], (), ("false", "true")),
        ([1, "4,5"], (), ("score",)),
        ([1.5, 2.5, "N/A"], (), ("score",)),
        (["a", -100, "b", float("nan")], (), ("a", "b")),
        ([0, 1], ("bad", "good"), ("bad", "good")),
        (["good", "ugly"], ("bad", "good"), ("good", "ugly")),
    ],
)
def test_labels_come_from_the_data_unless_the_models_serve(values, known, expected):
    assert labels_for_head([("Row", {"text": "a", "label": v}) for v in values], known) == expected


@pytest.mark.parametrize("slip", ["Café", "café.", "cafe\u0301"])
def test_a_label_in_two_spellings_is_named(slip):
    rows = [
        (f"Line {n}", {"text": "a", "label": v}) for n, v in enumerate(["café", "tea", slip], 1)
    ]
    with pytest.raises(jm.JaxModelsError, match=r"Line 3 has the label .* and others 'café'"):
        labels_for_head(rows, ())


ROWS = [{"text": "one, two", "label": "é"}, {"text": "three", "label": "b"}]


@pytest.mark.parametrize(
    ("name", "contents", "lines"),
    [
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)), [1, 3]),
        ("a.csv", '\ufefftext,label\r\n"one, two",é\r\n,\r\n\r\nthree,b', [2, 5]),
        ("a.csv", "My data\nID;Label;Text\n1;é;one, two\n2; b ;three\n", [3, 4]),
        ("a.tsv", "text\tlabel\none, two\té\nthree\tb\n", [2, 3]),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, name, contents, lines):
    (path := tmp_path / name).write_bytes(contents.encode())
    found = [(name, {key: row[key] for key in ROWS[0]}) for name, row in Rows(path)]
    assert found == [(f"Line {n} of {path}", r) for n, r in zip(lines, ROWS, strict=True)]


def test_columns_can_be_renamed_and_cells_hold_lists_and_paths(tmp_path):
    def read(contents, **columns):
        (tmp_path / "a.csv").write_text(contents)
        return next(iter(Rows(tmp_path / "a.csv", columns=columns)))[1]

    assert read("Q,A\nWhy?,So.", prompt="q", completion="a") == {
        "prompt": "Why?",
        "completion": " So.",
    }
    assert read('tokens,tags\na b,"[""O"", ""X""]"') == {"tokens": "a b", "tags": ["O", "X"]}
    assert read("tokens,tags\n[CLS] a [SEP],O X O")["tokens"] == "[CLS] a [SEP]"
    assert read('prompt,completion\n"[{""role"":1}]",[1]') == {
        "prompt": [{"role": 1}],
        "completion": "[1]",
    }
    assert read("image,caption\nx\\a.png,Hi")["image"] == str(tmp_path / "x" / "a.png")
    with pytest.raises(jm.JaxModelsError, match=r"Line 1 .* training needs.*--column text=review"):
        read("review,stars\nGood,5")


@pytest.mark.parametrize(
    "contents",
    [
        "tokens,tags\n\"['a', 'b']\",O X",
        "tokens,tags\n['a' 'b'],O X",
        "tokens,tags\na b,[0 1]",
        "prompt,completion\n[{'role':1}],a",
        "messages\n[{'role':1}]",
    ],
)
def test_a_list_in_pythons_or_numpys_syntax_is_refused_and_never_split_at_spaces(
    tmp_path, contents
):
    (tmp_path / "a.csv").write_text(contents)
    with pytest.raises(jm.JaxModelsError, match=r"Line 2 of .* isn't JSON.*json\.dumps"):
        list(Rows(tmp_path / "a.csv"))


def test_a_json_array_is_read_as_json_loads_reads_it_wherever_a_chunk_ends(tmp_path):
    for shift in range(14):
        texts = ["x" * (2**16 - 24 + shift) + "😀\\ud83d é", "😀" * 9000]
        rows = [{"text": text, "score": 0.5} for text in texts]
        (tmp_path / "a.json").write_text(json.dumps(rows))
        assert [row for _, row in Rows(tmp_path / "a.json")] == rows


@pytest.mark.parametrize(
    ("second_row", "message"),
    [
        (rb'{"text": "half \ud83d an emoji"}', "half of a surrogate pair"),
        (rb'{"text": "\ud83d\u0041"}', "half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "bytes that aren't text"),
        (b'{"text": "a", "score": NaN}', "JSON has no NaN"),
        (b'{"text": "a", "id": 18446744073709551616}', "over 64 bits"),
    ],
)
def test_what_a_json_array_cannot_hold_is_named(tmp_path, second_row, message):
    (tmp_path / "a.json").write_bytes(b'[{"text": "fine"}, ' + second_row + b"]")
    with pytest.raises(jm.JaxModelsError, match=f"after item 1, .*{message}"):
        list(Rows(tmp_path / "a.json"))


def test_bad_rows_are_named_together():
    rows = [
        {"text": "fine"},
        {"text": " "},
        {"image": "a.png", "caption": "A"},
        {"messages": CHAT[:2]},
        {"messages": [{"role": "user"}]},
        {"prompt": "x" * 600, "completion": "y"},
        "text",
    ]
    with pytest.raises(jm.JaxModelsError) as caught:
        tokenized(LLAMA, BYTES, rows)
    starts = [
        "Row 2 needs a text",
        "Row 3 has ['image', 'caption'], but this model learns from",
        "Row 4 has no answer",
        'Row 5: Message 1 needs a "role"',
        "Row 6 has nothing to learn in its first 512 tokens",
        "Row 7 has []",
    ]
    assert [p[: len(s)] for p, s in zip(caught.value.problems, starts, strict=True)] == starts
