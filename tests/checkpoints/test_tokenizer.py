import pytest
import transformers

import jaxmodels as jm
from tests.common import byte_tokenizer


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_file_with_a_byte_order_mark_is_named(tmp_path, name, encoding):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text("utf-8"), encoding)
    with pytest.raises(jm.JaxModelsError, match=rf"{name} in .* begins with a byte-order mark"):
        jm.load_tokenizer(tmp_path)


def test_a_vocabulary_file_is_enough(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nsky\n##s\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}', "utf-8-sig")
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
