"""Every way to give rows leads to the same examples, and no key that matters is dropped."""

import csv
import json
import sys
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jaxmodels as jm
from jaxmodels.data.dialects import standardized
from jaxmodels.data.rows import Rows
from tests.common import byte_tokenizer
from tests.examples import dataset, tokenized
from tests.training.test_data import BYTES, LLAMA, WORDS, bert, examples, learned


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


SYSTEM = {"role": "system", "content": "Be brief"}
CHAT = [SYSTEM, *turns("Hi", "Hello", "Add\n\n1 2", "3")]
TEXT = "<s>system: Be brief</s>user: Hi</s>assistant: Hello</s>user: Add\n\n1 2</s>assistant: 3</s>"
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[each["role"]], "value": each["content"]} for each in CHAT]
ALPACA = {"instruction": "Add", "input": "1 2", "output": "3"}
EARLIER = {"system": "Be brief", "history": [["Hi", "Hello"]]}


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows]
            csv.writer(file).writerows([rows[0], *cells])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 7, "weight": 1},
        {"Messages": CHAT[1:], "System": "Be brief"},
        {"conversations": SHAREGPT},
        {"messages": [each | {"role": f" {each['role'].title()}"} for each in CHAT]},
        {"conversations": SHAREGPT[1:], "system": "Be brief", "tools": ""},
        ALPACA | EARLIER | {"text": "The same, in another template"},
    ],
)
def test_a_chat_is_the_same_in_every_dialect_and_format(tmp_path, row, suffix):
    ((example,),) = tokenized(LLAMA, BYTES, write(tmp_path / f"a{suffix}", [row]))
    assert BYTES.decode(example["input_ids"]) == TEXT
    assert BYTES.decode(example["labels"][example["labels"] != -100]) == "Hello</s>3</s>"


def test_a_base_model_takes_the_text_beside_an_instruction():
    (tokenizer := byte_tokenizer()).chat_template = None
    assert learned(ALPACA | {"text": "Add 1 2: 3"}, tokenizer) == ["Add 1 2: 3</s>"]


def test_sharegpts_calls_results_and_weights_become_those_of_messages():
    call = {"name": "add", "arguments": {"a": 1}}
    given = [
        {"from": "function_call", "value": json.dumps(call), "weight": 0},
        {"from": "observation", "value": "2"},
    ]
    calls = [{"type": "function", "function": call}]
    assert standardized({"conversations": given}, has_template=True)["messages"] == [
        {"role": "assistant", "content": "", "tool_calls": calls, "weight": 0},
        {"role": "tool", "content": "2"},
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("Q"), "chosen": turns("", "a")[1:], "rejected": turns("", "b")[1:]},
        {"prompt": "Q", "chosen": turns("", "a")[1:], "rejected": turns("", "b")[1:]},
        {"prompt": "Q", "chosen": turns("Q", "a"), "rejected": turns("Q", "b")},
        {"instruction": "Q", "input": "", "chosen": "a", "rejected": "b"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
    ],
)
def test_a_preference_keeps_its_prompt_in_every_dialect(row):
    (example,) = examples(LLAMA, BYTES, row | {"system": "S"})
    for key, answer in [("input_ids", "a"), ("rejected_input_ids", "b")]:
        assert BYTES.decode(example[key]) == f"<s>system: S</s>user: Q</s>assistant: {answer}</s>"


def test_a_tokenized_row_keeps_its_own_labels():
    def labels(**row):
        rows = Rows([{"input_ids": np.array([5, 6, 7, 8]), "text": "Not this"} | row])
        return tokenized(LLAMA, BYTES, rows)[0][0]["labels"].tolist()

    assert labels() == [5, 6, 7, 8]
    assert labels(labels=[-100, -100, 7, -100]) == [-100, -100, 7, -100]
    assert labels(completion_mask=[0, 0, 1, 1]) == [-100, -100, 7, 8]
    assert labels(completion_mask=[0, 0, 1, 1], assistant_masks=[0, 1, 1, 0])[1:] == [-100, 7, -100]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "the key 'label'"),
        ({"messages": CHAT, "kto_tag": False}, "the key 'kto_tag'"),
        ({"messages": CHAT, "weight": 0}, "the key 'weight'"),
        ({"messages": CHAT, "images": ["a.png"]}, "the key 'images'"),
        ({"messages": CHAT, "system": "Be long"}, "another text under 'system'"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "the key 'system'"),
        ({"prompt": "a", "completion": "b", "tools": [{}]}, "the key 'tools'"),
        ({"text": "a", "labels": [1, 2]}, "the key 'labels'"),
        ({"text": "a", "completion_mask": [0, 1]}, "the key 'completion_mask'"),
        ({"input_ids": [5, 6], "position_ids": [0, 0]}, "the key 'position_ids'"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "a 0 or a 1 in its completion_mask"),
        ({"question": "Q", "chosen": "a", "rejected": "b"}, "the key 'question'"),
        ({"instruction": "a", "context": "b", "output": "c"}, "the key 'context'"),
        (ALPACA | {"history": "Hi"}, "pairs as its history"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "The speaker 'narrator'"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        examples(LLAMA, BYTES, row)


def test_a_column_can_be_dropped_and_preferences_are_not_mixed_with_texts(tmp_path):
    path = write(tmp_path / "a.csv", [{"text": "a", "Weight": 70}])
    assert [row for _, row in Rows(path, dropped=["weight"])] == [{"text": "a"}]
    rows = [{"text": "a"}, {"prompt": "a", "chosen": "b", "rejected": "c"}]
    for mixed in (rows, rows[::-1]):
        with pytest.raises(jm.JaxModelsError, match="Row 2 is of another kind"):
            dataset(LLAMA, BYTES, mixed, 1)


def test_a_number_with_a_comma_is_read_or_refused():
    def label(text):
        model = bert("SequenceClassification", labels=["score"])
        return examples(model, WORDS, {"text": "a", "label": text})[0]["labels"]

    assert list(map(label, ["4,5", "0,125", "1,250,000"])) == [4.5, 0.125, 1.25e6]
    assert list(map(label, ["1,250.5", "1.250,5", "1\xa0250,5"])) == [1250.5] * 3
    with pytest.raises(jm.JaxModelsError, match=r"could mean 1250 or 1\.250"):
        label("1,250")


def test_several_files_and_any_sequence_are_read_in_order(tmp_path):
    rows = [{"text": f"{n} é" * 9000} for n in range(6)]  # longer than one read of a JSON array
    paths = [write(tmp_path / "a.json", rows[:4]), str(write(tmp_path / "b.parquet", rows[4:]))]

    class Indexed:
        __len__, __getitem__ = rows.__len__, rows.__getitem__

    for source in (paths, iter(rows), Indexed()):
        assert [row for _, row in Rows(source)] == rows
    assert [name for name, _ in Rows(paths)][3:5] == [
        f"Item 4 of {paths[0]}",
        f"Row 1 of {paths[1]}",
    ]


def test_looking_at_the_first_rows_loses_none_of_a_source_that_is_read_once():
    class Stream:
        remaining = iter([{"input_ids": [n, n]} for n in range(250)])

        def __iter__(self):
            yield from self.remaining

    tokens = tokenized(LLAMA, BYTES, Stream())
    assert [example["input_ids"][0] for (example,) in tokens] == list(range(250))


def test_arrow_adds_no_null_arguments_to_a_call(tmp_path):
    rows = [{"messages": [{"arguments": {key: 1}}]} for key in "ab"]

    class ArrowDataset(list):
        column_names = ("messages",)

    filled = ArrowDataset(pyarrow.Table.from_pylist(rows).to_pylist())
    for source in (write(tmp_path / "a.parquet", rows), filled):
        assert [row for _, row in Rows(source)] == rows


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"text": "a"}])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(jm.JaxModelsError, match="pip install pyarrow"):
        list(Rows(path))


def test_the_checksum_is_of_each_examples_ids_and_labels_in_order():
    rows = [{"input_ids": [n, n + 1], "labels": [-100, n + 1]} for n in range(600)]
    data = dataset(LLAMA, BYTES, rows, 1)
    assert data.checksum() == zlib.crc32(np.int32([[n, n + 1, -100, n + 1] for n in range(600)]))
