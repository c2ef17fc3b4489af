"""A window layer's ring of slots, against transformers reading each row whole."""

import jax
import numpy as np
import pytest

import jaxmodels as jm
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive
from tests.references import greedy, run, tiny

WINDOW = 6


def gemma(**options):
    sizes = {"num_hidden_layers": 5, "vocab_size": 259, "sliding_window": WINDOW}
    return tiny(
        "gemma3_text", **sizes | options, sliding_window_pattern=2, tie_word_embeddings=False
    )


@pytest.fixture(scope="module")
def model():
    return jm.load(gemma(), mesh=mesh(2))


def test_a_window_layer_holds_only_its_window(model):
    def slots(cache):
        return [layer.keys.shape[2] for layer in cache.layers]

    assert slots(model.new_cache(1, 100)) == [6, 100, 6, 100, 6]
    assert slots(model.new_cache(1, 4).grown(9)) == [6, 9, 6, 9, 6]
    assert slots(model.new_cache(1, 100, sliding=False)) == [100] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("scan_layers", "dp"), [exhaustive(False, 1), (True, 2)])
def test_any_pieces_with_any_padding_give_the_whole_pass(scan_layers, dp):
    model, rng = (
        jm.load(gemma(), mesh=mesh(2, dp), scan_layers=scan_layers),
        np.random.default_rng(0),
    )
    sizes = [1, 9, 1, 1, *rng.choice([1, 9], 8)]
    ids, mask = (
        token_ids(3, sum(sizes)),
        rng.random((3, sum(sizes))) > np.array([[0], [0.3], [0.8]]),
    )
    cache, logits = model.new_cache(3, 1), []
    for piece, real in zip(
        *(np.split(x, np.cumsum(sizes)[:-1], 1) for x in (ids, mask)), strict=True
    ):
        output = model(piece, real, cache=cache.grown(sum(sizes) if logits else 1))
        cache, logits = output.cache, [*logits, output.logits]
    for row, real, found in zip(ids, mask, np.concatenate(logits, 1), strict=True):
        assert_close(found[real], run(gemma(), row[real][None]).logits[0])


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [exhaustive(3), 20])
def test_rejected_drafts_leave_no_trace_in_sliding_layers(model, drafts):
    # Every pair of tokens is in the prompt, so each step has drafts, and most are wrong.
    answer = greedy(gemma(), start := token_ids(9).tolist(), 12)
    prompts = [[*answer[:6], 7, *answer[5:], 9, *start], [4, 5, 6] * 5]
    results = jm.Generator(model).generate(
        prompts, max_new_tokens=24, prompt_lookup_num_tokens=drafts
    )
    assert [each.token_ids for each in results] == [greedy(gemma(), p, 24) for p in prompts]


@pytest.mark.slow
def test_a_chat_reuses_the_pages_of_sliding_layers_also_after_an_edit(model):
    tokenizer = byte_tokenizer()
    generator, first = jm.Generator(model, tokenizer), [{"role": "user", "content": "Hello there"}]
    later = [*first, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "And?"}]
    edited = [{"role": "user", "content": "Hello you"}]
    generator.chat(first, max_new_tokens=1)
    for messages, cached in [
        (later, len("_user: Hello there_assistant: ")),
        (edited, len("_user: Hello ")),
    ]:
        result = generator.chat(messages, max_new_tokens=5)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert (result.token_ids, result.cached_tokens) == (greedy(gemma(), ids, 5), cached)


@pytest.mark.slow
def test_what_a_ring_has_dropped_is_never_read_in_silence(model):
    ids = token_ids(1, 9)
    cache = model(ids, cache=model.new_cache(1, 32)).cache
    one_back, two_back = (cache.replace(lengths=cache.lengths - n) for n in (1, 2))
    assert_close(model(ids[:, -1:], cache=one_back).logits, run(gemma(), ids).logits[:, -1:])
    assert np.isnan(model(ids[:, -1:], cache=two_back).logits).all()
    with pytest.raises(jm.JaxModelsError, match="sliding=False"):
        model(ids, np.ones((1, 1, 9, 32), bool), cache=model.new_cache(1, 32))


def test_a_scan_compiles_each_place_in_the_pattern_once():
    def lines(layers):
        config = jm.Gemma3TextConfig(num_hidden_layers=layers)
        model = jm.load(gemma(), config=config, scan_layers=True, abstract=True)
        return (
            jax.jit(lambda model: model(token_ids(1, 4)).logits).lower(model).as_text().count("\n")
        )

    assert lines(62) < 1.1 * lines(14)
