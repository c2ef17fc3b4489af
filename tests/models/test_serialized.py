"""Whole models with serialized tables, the serialized loss, and scoring."""

import json

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.magma_reference import HEAD_ROWS, VOCAB, build_gptj, save_neo
from tests.marks import exhaustive, slow
from tests.references import build, build_bert, greedy, run, tiny
from tests.sharding.test_budget import SUMS, WIDTH, assert_budget

IDS, TOKENIZER = token_ids(3, 7), byte_tokenizer()


@pytest.mark.parametrize(
    ("tied", "tp", "dp"), [exhaustive(True, 1, 1), exhaustive(True, 4, 2), slow(False, 3, 1)]
)
def test_a_serialized_model_generates_within_budget_and_saves_as_usual(tmp_path, tied, tp, dp):
    reference = tiny(tie_word_embeddings=tied)
    model = jm.load(reference, mesh=mesh(tp, dp), serialize=5)
    for table in (model.model.embed_tokens, model.head.table):
        assert isinstance(table, jm.SerializedEmbedding)
        assert len(table.split_embeddings) == 5
    assert model.num_parameters() == reference.num_parameters()
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    options = {"repetition_penalty": 1.3}
    (result,) = jm.Generator(model).generate(IDS[0], max_new_tokens=8, **options)
    assert result.token_ids == greedy(reference, IDS[0], 8, **options)
    if tp > 1:
        state = jax.jit(jm.prefill)(model, IDS[:dp], model.new_cache(dp, 8))
        assert_budget(jm.decode_step, model, state, sums=SUMS, floats=WIDTH, gathered=[tp, tp])

    moved = jm.reshard(model, mesh(2))
    assert len(moved.head.table.split_embeddings) == 5
    jm.save(moved, tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(saved[name], weight) for name, weight in reference.state_dict().items())


def test_berts_table_and_head_can_be_serialized():
    reference = build_bert("BertForMaskedLM")
    model = jm.load(reference, mesh=mesh(4), serialize=3)
    assert model.bert.embeddings.word_embeddings.split_embeddings[0].padding_idx == 0
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    with pytest.raises(jm.JaxModelsError, match=r"factor is 27, but .* 26 on each of 4 devices"):
        jm.load(reference, mesh=mesh(4), serialize=27)


def mean_loss(model, ids, labels, factor=None):
    hidden = model.model(ids).last_hidden_state
    losses = jm.serialized_cross_entropy(model.head, hidden, labels, factor=factor)
    return losses.sum() / (labels != -100).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp", "dp", "factor", "serialize"),
    [
        exhaustive("tied", 1, 1, 7, None),
        ("tied", 4, 2, 3, 2),
        ("gptj", 8, 1, 99, None),
        exhaustive("gptj", 2, 2, None, 3),
    ],
)
def test_the_loss_and_its_gradients_are_torchs(tmp_path, family, tp, dp, factor, serialize):
    if family == "gptj":
        source = save_neo(reference := build_gptj(head_rows=HEAD_ROWS), tmp_path)
    else:
        source = reference = build(tie_word_embeddings=True, pad_token_id=int(IDS[0, 0]))
    labels = token_ids(3, 7, seed=1)
    labels[0, :3], labels[1, :2] = -100, (0, reference.config.vocab_size - 1)
    logits = reference(torch.tensor(IDS)).logits[..., :VOCAB]
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels))
    expected.backward()
    model = jm.load(source, mesh=mesh(tp, dp), serialize=serialize)
    step = jax.jit(jax.value_and_grad(mean_loss), static_argnums=3)
    loss, gradient = step(model, IDS, labels, factor)
    assert_close(loss, expected, atol=1e-5)
    gradients = gradient.state_dict()
    for name, weight in reference.named_parameters():
        assert_close(gradients[name], weight.grad, atol=1e-5)


@pytest.mark.slow
def test_skipping_unlabelled_tokens_changes_no_loss_and_no_gradient():
    """Each device has another share of labels: none, one, a third, and all."""
    rng, reference = np.random.default_rng(0), build()
    hidden, labels = rng.normal(size=(4, 200, 72)).astype("float32"), token_ids(4, 200)
    labels[0], labels[1, :-1], labels[2, rng.permutation(200)[67:]] = -100, -100, -100
    states = torch.tensor(hidden, requires_grad=True)
    logits = reference.lm_head(states).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
    expected.sum().backward()

    def total(head, hidden):
        losses = jm.serialized_cross_entropy(head, hidden, labels, factor=3)
        return losses.sum(), losses

    head = jm.load(reference, mesh=mesh(2, 2, 2)).head
    (to_head, to_hidden), losses = jax.jit(jax.grad(total, (0, 1), has_aux=True))(head, hidden)
    assert_close(losses, expected)
    assert_close(to_hidden, states.grad)
    assert_close(to_head.table.weight[:101, :72], reference.lm_head.weight.grad)


def test_a_label_outside_the_vocabulary_is_an_error_or_under_jit_nan():
    head, hidden = jm.load(tiny(), mesh=mesh(4)).head, np.ones((4, 72), np.float32)
    labels = np.array([3, 101, -1, -100])
    losses = jax.jit(jm.serialized_cross_entropy)(head, hidden, labels)
    assert np.isnan(losses).tolist() == [False, True, True, False]
    with pytest.raises(jm.JaxModelsError, match="from 0 to 100, or -100"):
        jm.serialized_cross_entropy(head, hidden, labels)
    with pytest.raises(jm.JaxModelsError, match="an integer label for each"):
        jm.serialized_cross_entropy(head, hidden, labels[:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "dp", "width"), [exhaustive(1, 1, 576), (4, 2, 576), exhaustive(2, 1, 4096)]
)
def test_the_loss_needs_under_a_quarter_of_the_plain_ones_memory(tp, dp, width):
    config = jm.LlamaConfig(vocab_size=49_152, hidden_size=width, num_hidden_layers=1)
    model = jm.LlamaForCausalLM(config, mesh=mesh(tp, dp), rngs=None)
    rows = model.layout.sharding("batch")
    hidden = jax.ShapeDtypeStruct((4, 1024, width), "float32", sharding=rows)
    labels = jax.ShapeDtypeStruct((4, 1024), "int32", sharding=rows)

    def report(losses):
        gradient = jax.value_and_grad(lambda *args: losses(*args).mean(), (0, 1))
        return jm.analyze(gradient, model.head, hidden, labels)

    plain = report(lambda head, x, y: optax.softmax_cross_entropy_with_integer_labels(head(x), y))
    serialized = report(jm.serialized_cross_entropy)
    assert 4 * serialized.memory.temporary <= plain.memory.temporary
    # One sum of the hidden states' gradient over tp, one of the table's over dp, and a few
    # numbers for each token.
    limit = 4 * (4096 // dp * (width + 8) + 49_152 // tp * width)
    assert {each.kind for each in serialized.collectives} <= {"all-reduce"}
    assert sum(each.bytes * each.count for each in serialized.collectives) <= limit


def expected_logprobs(text, window=512, stride=256):
    """Token by token, each from the start of the first window that reaches it."""
    ids, found = TOKENIZER.encode(text), []
    for place in range(1, len(ids)):
        start = next(start for start in range(0, place, stride) if place < start + window)
        logits = run(tiny(vocab_size=259), np.array([ids[start:place]])).logits[0, -1]
        found.append(float(logits.log_softmax(-1)[ids[place]]))
    return found


@pytest.mark.parametrize(("window", "stride"), [(512, 256), exhaustive(16, 8), (8, 7)])
def test_scores_are_torchs_in_any_windows(window, stride):
    model = jm.load(tiny(vocab_size=259), mesh=mesh(2, 2))
    texts = ["The quick brown fox jumps over the dog.", "é", "Fifteen letters", ""]
    options = {} if window == 512 else {"max_length": window, "stride": stride}
    *results, empty = jm.score(model, TOKENIZER, texts, **options)
    for text, result in zip(texts, results, strict=False):
        expected = expected_logprobs(text, window, stride)
        assert_close(result.token_logprobs, expected)
        assert result.token_ids == TOKENIZER.encode(text)[1:]
        assert result.logprob == pytest.approx(sum(expected), rel=1e-5)
        assert result.perplexity == pytest.approx(np.exp(-np.mean(expected)), rel=1e-4)
    assert (empty.logprob, empty.perplexity) == (0, None)


def test_the_score_command_takes_lines_or_a_whole_file(tmp_path, capsys):
    tiny(vocab_size=259).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfOne line\r\nand another")
    command = ["score", str(tmp_path), f"--file={tmp_path / 'a.txt'}", "--dtype=float32", "--tp=2"]
    main([*command, "--whole", "--json", "--serialize=3"])
    found = json.loads(capsys.readouterr().out)["token_logprobs"]
    assert_close(found, expected_logprobs("One line\nand another"))
    main(command)
    out, err = capsys.readouterr()
    both = expected_logprobs("One line") + expected_logprobs("and another")
    assert [line.split("\t")[1] for line in out.splitlines()] == ["tokens 8", "tokens 11"]
    assert float(err.split()[-1]) == pytest.approx(np.exp(-np.mean(both)), rel=1e-4)
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--max-length=8", "--stride=8"])
    assert "stride must be from 1 to 7" in capsys.readouterr().err
