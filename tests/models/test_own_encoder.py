"""A user's changes to an encoder reach every job, or are refused. The docs write a new one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from tests.common import BERT_SIZES, assert_close, mesh, seeded, token_ids
from tests.references import build_bert, run_on_text, word_tokenizer


@dataclass(frozen=True, kw_only=True)
class Config(jm.EncoderConfig):
    model_type: str = "with_alibi"
    hidden_act: str = "gelu"


class Block(nnx.Module):
    def __init__(self, make):
        self.attention = jm.Attention(make, 48, num_heads=6, num_kv_heads=3, head_dim=8)

    def __call__(self, x, context, cache):
        return x + self.attention(x, context, cache)[0], cache


class WithAlibi(jm.Encoder):
    def declare(self, make):
        self.embed_tokens = jm.Embedding(make, jm.Axis("vocab", 101), jm.Axis("embed", 48))
        self.layers = nnx.List([Block(make)])

    def attention_bias(self, seq):
        distance = abs(jnp.arange(seq) - jnp.arange(seq)[:, None])
        return -(0.5 ** jnp.arange(6))[None, :, None, None] * distance


def test_a_bias_for_each_head_is_the_same_as_a_mask_of_those_values():
    class WithoutBias(WithAlibi):
        attention_bias = jm.Encoder.attention_bias

    config, ids = Config(**BERT_SIZES), token_ids(2, 7)
    model = seeded(WithAlibi, config, mesh(4))
    expected = seeded(WithoutBias, config)(ids, np.asarray(model.attention_bias(7)))
    assert_close(model(ids).last_hidden_state, expected.last_hidden_state)


@pytest.mark.slow
def test_changed_parts_reach_the_call_fill_mask_and_the_loss_alike():
    class Halved(jm.BertModel):
        def __call__(self, *arguments, **options):
            output = super().__call__(*arguments, **options)
            return output.replace(last_hidden_state=output.last_hidden_state / 2)

    class Tripled(jm.BertForMaskedLM):
        encoder_class = Halved

        def transform(self, x):
            return 3 * super().transform(x)

    reference, tokenizer = build_bert("BertForMaskedLM"), word_tokenizer()
    model, text = jm.load(reference, architecture=Tripled), "ab [MASK]"
    head = reference.cls.predictions
    hidden = run_on_text(reference.bert, tokenizer, text).last_hidden_state
    expected = head.decoder(3 * head.transform(hidden / 2)).log_softmax(-1)[0, -2]

    ids = np.array([tokenizer.encode(text)])
    assert_close(jax.nn.log_softmax(model(ids).logits[0, -2]), expected)
    ((mask,),) = jm.fill_mask(model, tokenizer, text, top_k=1)
    assert_close(np.log(mask.candidates[0].score), expected.max())
    batch = {"input_ids": ids, "labels": np.where(ids == tokenizer.mask_token_id, 9, -100)}
    (term,) = jax.jit(lambda model: model.task.terms(model, batch, None))(model)
    assert_close(term.loss, -expected[9])


def test_a_block_that_would_mix_in_padding_is_refused_or_gives_nan():
    class Centring(Block):
        def __call__(self, x, context, cache):
            return super().__call__(x - x.mean(axis=1, keepdims=True), context, cache)

    class Centred(WithAlibi):
        def declare(self, make):
            super().declare(make)
            self.layers = nnx.List([Centring(make)])

    model, ids = seeded(Centred, Config(**BERT_SIZES)), token_ids(2, 3)
    mask = np.array([[1, 1, 1], [1, 1, 0]])
    with pytest.raises(jm.JaxModelsError, match="Centring mixes tokens"):
        model(ids, mask)
    traced = jax.jit(lambda mask: model(ids, mask).last_hidden_state)(mask)
    assert np.isnan(traced).any(axis=(1, 2)).tolist() == [False, True]


def test_what_nothing_would_call_or_find_is_refused_at_once():
    with pytest.raises(jm.JaxModelsError, match=r"Nothing would call Old\.forward"):

        class Old(jm.BertForMaskedLM):
            def forward(self, inputs, key): ...

    class Empty(jm.Encoder):
        def declare(self, make): ...

    with pytest.raises(jm.JaxModelsError, match=r"must set self\.embed_tokens and self\.layers"):
        Empty(Config(**BERT_SIZES), rngs=None)
