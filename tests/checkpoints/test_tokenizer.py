import pytest
import transformers

import jaxmodels as jm
from tests.common import byte_tokenizer


def test_files_with_a_byte_order_mark_load(tmp_path):
    original = byte_tokenizer()
    original.save_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8"), "utf-8-sig")
    tokenizer = jm.load_tokenizer(tmp_path)
    assert tokenizer.encode("héllo") == original.encode("héllo")
    assert tokenizer.chat_template == original.chat_template


def test_a_vocabulary_file_is_enough(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nsky\n##s\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert jm.load_tokenizer(tmp_path).encode("skys") == [2, 5, 6, 3]


@pytest.mark.parametrize("name", ["BertTokenizer", "GPT2Tokenizer"])
def test_a_chat_template_changes_no_token_or_input(tmp_path, name):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    roles = dict(zip(["pad_token", "unk_token", "bos_token", "eos_token"], words, strict=False))
    original = getattr(transformers, name)(vocab={w: i for i, w in enumerate(words)}, **roles)
    original.chat_template = byte_tokenizer().chat_template
    original.save_pretrained(tmp_path)
    tokenizer = jm.load_tokenizer(tmp_path)
    assert tokenizer.special_tokens_map == original.special_tokens_map
    assert tokenizer.model_input_names == original.model_input_names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no tokenizer"),
        ("{", "tokenizer.json isn't valid JSON"),
        ("{}", "can't be read"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_missing_or_broken_tokenizer_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load_tokenizer(tmp_path)
