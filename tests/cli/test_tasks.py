import json

import numpy as np
import pytest

from jaxmodels.cli import main
from tests.common import assert_close
from tests.references import build_bert, run_on_text, tiny, word_tokenizer

TOKENIZER = word_tokenizer()


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, reference, *args):
        reference.save_pretrained("model")
        TOKENIZER.save_pretrained("model")
        capsys.readouterr()
        main([name, "model", "--dtype=float32", "--tp=2", *args])
        lines = capsys.readouterr().out.splitlines()
        return list(map(json.loads, lines)) if "--json" in args else lines

    return run


def test_embed_writes_a_row_for_each_text_of_a_file(command, tmp_path):
    reference = build_bert()
    (tmp_path / "in.csv").write_text("id;body\n1;ab c\n2;d\n")
    command("embed", reference, "--file=in.csv", "--column=body", "--pooling=cls", "-o", "a/b.npy")
    states = [run_on_text(reference, TOKENIZER, text)[0][0, 0] for text in ("ab c", "d")]
    assert_close(np.load("a/b.npy"), np.stack(states))
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b.npy"]


def test_fill_mask_prints_the_likeliest_token(command):
    reference = build_bert("BertForMaskedLM", vocab_size=57)
    score, best = run_on_text(reference, TOKENIZER, "a [MASK]").logits[0, 2].softmax(-1).max(-1)
    expected = f"{TOKENIZER.convert_ids_to_tokens(int(best))} {score:.3f}"
    assert command("fill-mask", reference, "a [MASK]", "--top-k=1") == [expected]


def test_classify_takes_pairs_with_flags_among_them(command):
    reference = build_bert("BertForSequenceClassification")
    (result,) = command("classify", reference, "ab", "--pairs", "c d", "--json")
    assert_close(result["logits"], run_on_text(reference, TOKENIZER, "ab", "c d").logits[0])


def test_classify_prints_entities_with_their_spans(command):
    reference = build_bert("BertForTokenClassification", id2label={0: "B-X"})
    assert command("classify", reference, "ab c") == ["X 'ab' 0:2 1.000 | X 'c' 3:4 1.000"]


def test_answer_takes_its_context_from_a_file(command, tmp_path):
    reference = build_bert("BertForQuestionAnswering")
    (tmp_path / "context.txt").write_text("a b c d")
    output = run_on_text(reference, TOKENIZER, "q", "a b c d")
    best = int((output.start_logits + output.end_logits)[0, 3:7].argmax())
    args = ["q", "--context-file=context.txt", "--max-answer-length=1", "--json"]
    (result,) = command("answer", reference, *args)
    assert (result["text"], result["start"]) == ("abcd"[best], 2 * best)


@pytest.mark.slow
def test_inspect_reports_on_a_model_without_reading_its_weights(command, monkeypatch):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    (report,) = command("inspect", build_bert(), "--json", "--sequence-length=10")
    assert [each["bytes"] for each in report["collectives"]] == [10 * 48 * 4] * 5
    assert "Collectives: 7, " in "\n".join(command("inspect", tiny(), "--work=decode"))
    assert "(backward)" in "\n".join(command("inspect", tiny(), "--work=gradient"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["embed", "a"], "--output vectors.npy or --json"),
        (["embed", "a", "-o", "model/config.json/out.npy"], "is a file, not a folder"),
        (["embed", "a", "-o", "out.txt"], "must be a .npy file"),
        (["embed", "--json"], "either as arguments or with --file"),
        (["embed", "--json", "--file=none.txt"], "no file none.txt"),
        (["embed", "--json", "a", "--column=x"], "describe a --file"),
        (["embed", "--json", "a", "--max-length=999"], "the model takes 64"),
        (["classify", "a", "--pairs"], "even number"),
        (["classify", "a"], "this is a BertModel"),
        (["answer", "q"], "--context"),
        (["inspect", "--work=decode"], "no decode step"),
        (["inspect", "--sequence-length=65"], "at most 64 tokens"),
        (["generate", "a"], "no language head"),
    ],
)
def test_a_mistake_exits_2_before_any_weight_is_loaded(command, capsys, monkeypatch, args, message):
    monkeypatch.setattr("jaxmodels.checkpoints.source.folder_weights", None)
    with pytest.raises(SystemExit) as caught:
        command(args[0], build_bert(), *args[1:])
    assert caught.value.code == 2
    assert message in capsys.readouterr().err
