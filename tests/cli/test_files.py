import io

import pytest

import jaxmodels as jm
from jaxmodels.cli.output import for_terminal
from jaxmodels.cli.texts import TextsInFile
from jaxmodels.data.files.data_file import DataFile

TEXTS = ["Café, au lait", 'She said "no"; twice']


def read(tmp_path, name, text, columns=("text",), encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return list(TextsInFile(DataFile(tmp_path / name), columns))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'Café, au lait \n\nShe said "no"; twice\n\n'),
        ("a.jsonl", '{"id": 1, "Text": "Caf\\u00e9, au lait"}\n\n"She said \\"no\\"; twice"'),
        ("a.json", '[\n "Café, au lait",\n {\n  "text": "She said \\"no\\"; twice"\n }\n]\n'),
        ("a.json", '{\n "text": "Café, au lait"\n}\n{\n "text": "She said \\"no\\"; twice"\n}'),
        ("a.csv", 'id,text\n1, "Café, au lait"\n,\n2,"She said ""no""; twice",\n'),
        ("a.CSV", 'My sheet;\n\nid; Text \n1;Café, au lait\n2;"She said ""no""; twice"\n'),
        ("a.csv", 'sep=;\ntext\nCafé, au lait\n"She said ""no""; twice"\n'),
        ("a.tsv", 'text\nCafé, au lait\nShe said "no"; twice\n'),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, name, text, newline, encoding):
    assert read(tmp_path, name, text.replace("\n", newline), encoding=encoding) == TEXTS


@pytest.mark.parametrize(
    ("name", "text"),
    [("a", "q\tc"), ("a.jsonl", '["q", "c"]'), ("a.csv", "Context,question\nc,q")],
)
def test_pairs_are_read_in_the_order_asked_for(tmp_path, name, text):
    assert read(tmp_path, name, text, ("question", "context")) == [("q", "c")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n", "holds no texts"),
        ("a.txt", "fine\ncafé", "Line 2 of .*a.txt holds bytes that aren't text"),
        ("a.xlsx", "PK\0\0", "isn't a text file"),
        ("a.jsonl", '"a"\n{"text": "b"', "Line 2 .* isn't one whole JSON value"),
        ("a.jsonl", '{"body": "b"}', r"has \['body'\].*--column"),
        ("a.jsonl", '{"text": null}', "needs a text for 'text', not None"),
        ("a.jsonl", '{"text": ' + "[" * 5000 + "]" * 5000 + "}", "Line 1 .* is nested"),
        (
            "a.json",
            '[{"text": "a"},\n{"text": "b"}',
            "after item 2, ends too soon. Is the file cut off",
        ),
        ("a.json", '[{"text": "a"},\n{"text": b}]', "after item 1, isn't valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after its JSON array"),
        ("a.parquet", "PAR1", "isn't a whole Parquet file"),
        ("a.csv", "id,body\n1,b", "--column"),
        (
            "a.csv",
            "id,kind,body\n1,news,Hi\n2,text,Rain is due\n3,a,b",
            "Line 1 .* no column 'text'",
        ),
        ("a.csv", ",kind,body\n0,text,Rain is due\n1,a,b", "Line 1 .* no column 'text'"),
        ("a.csv", "kind\ntext\nimage", "Line 1 .* no column 'text'"),
        ("a.csv", "text,text\na,b", "'text' more than once"),
        ("a.csv", 'text\n"a\nb"\nc, d', "Line 4 .* more cells than the header"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c', "Line 3 .* unclosed quote"),
        ("a.csv", "id,text\n1,", "Line 2 .* needs a text"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, text, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        read(tmp_path, name, text, encoding="latin-1")


def test_control_characters_reach_a_pipe_but_not_a_terminal():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    assert for_terminal("a\x1b[2J\a\tb\n", Terminal()) == "a\\x1b[2J\\x07\tb\n"
    assert for_terminal("a\x1b", io.StringIO()) == "a\x1b"
