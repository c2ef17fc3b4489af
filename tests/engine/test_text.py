"""From tokens to streamed text, with the tokens scripted and no model."""

import sys

import numpy as np
import pytest
import tokenizers
import transformers

from jaxmodels.cli.output import for_terminal
from jaxmodels.engine.options import Options
from jaxmodels.engine.prompts import TokenizedPrompt
from jaxmodels.engine.requests import Request
from jaxmodels.engine.sequence import Sequence
from tests.common import byte_tokenizer


def sentencepiece_like():
    """Llama 2's scheme: a marker for spaces, dropped at the start, and bytes for the unknown."""
    pieces = ["<s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "b", "▁a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def stream(tokenizer, ids, prompt=(), **options):
    request = Request(
        TokenizedPrompt(list(prompt), []), len(ids), Options.resolve(options, {}), True
    )
    sequence = Sequence(request, tokenizer)
    pieces = []
    for token in ids:
        if sequence.finish_reason is None:
            sequence.append(token)
            pieces.append(sequence.take_update().text)
    return pieces, sequence.completion()


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_pieces_join_to_the_text_up_to_its_first_stop_string(make):
    tokenizer, rng = make(), np.random.default_rng(0)

    def draw(size):
        return "".join(rng.choice(list("aab é日🙂"), size))

    for _ in range(300):
        text, stops = draw(20), [draw(rng.integers(2, 5)) for _ in range(2)]
        ids = tokenizer.encode(text, add_special_tokens=False)
        pieces, completion = stream(tokenizer, ids, stop_strings=stops)
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert "".join(pieces) == completion.text
        assert completion.finish_reason == ("stop" if ends else "length")
        assert completion.text == text[: min(ends)[1] if ends else None]


def test_bytes_that_form_no_character_decode_as_they_do_all_at_once():
    tokenizer, rng = byte_tokenizer(), np.random.default_rng(0)
    for ids in rng.integers(0, 259, (100, 30)).tolist():
        pieces, _ = stream(tokenizer, ids)
        assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
@pytest.mark.parametrize("kind", ["special", "unknown", "stray byte", "replacement character"])
def test_a_long_run_of_tokens_that_give_no_text_takes_linear_time(make, kind, monkeypatch):
    tokenizer, decoded = make(), []
    spelt = {
        text: tokenizer.encode(text, add_special_tokens=False) for text in ("é", "a", "\ufffd")
    }
    run = {
        "special": [tokenizer.bos_token_id],
        "unknown": [len(tokenizer) + 5],
        "stray byte": spelt["é"][-1:],
        "replacement character": spelt["\ufffd"][-3:],
    }[kind]
    ids = spelt["a"] + run * 2000 + spelt["a"]
    expected, decode = tokenizer.decode(ids, skip_special_tokens=True), tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **how: decoded.append(len(ids)) or decode(ids, **how)
    )
    pieces, completion = stream(tokenizer, ids)
    assert "".join(pieces) == completion.text == expected
    assert max(decoded) < 50


@pytest.mark.parametrize(
    ("minimum", "stop", "expected"),
    [
        (0, "\n", "one"),
        (3, "\n", "one"),
        (4, "\n", "one\ntwo, three"),
        (8, "\n", "one\ntwo, three"),
        (4, "\nt", "one"),  # it begins before the minimum, and ends after it
        (15, "\n", "one\ntwo, three\nfour"),
    ],
)
def test_a_stop_string_counts_only_after_min_new_tokens(minimum, stop, expected):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("one\ntwo, three\nfour", add_special_tokens=False)
    pieces, completion = stream(tokenizer, ids, stop_strings=stop, min_new_tokens=minimum)
    assert "".join(pieces) == completion.text == expected


def test_text_is_released_as_soon_as_it_is_certain():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("aéxyz!", add_special_tokens=False)
    assert stream(tokenizer, ids, stop_strings="xy!")[0] == ["a", "", "é", "", "", "xyz", "!"]


@pytest.mark.parametrize("prompt", ["b", "b日日日"])
def test_a_continuation_keeps_its_leading_space(prompt):
    tokenizer = sentencepiece_like()
    _, completion = stream(tokenizer, tokenizer.encode("a a"), tokenizer.encode(prompt))
    assert completion.text == " a a"


def test_control_characters_are_escaped_only_for_a_terminal(monkeypatch):
    text = "a\x1b[2J\a\n\té"
    for is_terminal, shown in [(False, text), (True, "a\\x1b[2J\\x07\n\té")]:
        monkeypatch.setattr(sys.stdout, "isatty", is_terminal.__bool__)
        assert for_terminal(text, sys.stdout) == shown
