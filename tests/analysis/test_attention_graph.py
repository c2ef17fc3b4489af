"""BERT's self-attention sublayer, operation by operation."""

import math
from collections import Counter

import jax
import pytest

import jaxmodels as jm
from jaxmodels.layers.dropout import with_dropout_key

pytestmark = pytest.mark.wheel

# All different, so that a shape tells what a tensor is. Fewer rows would get a decoding matmul.
B, S, H, HEADS, D = 11, 7, 60, 3, 20


def analyze(key=None):
    config = jm.BertConfig(hidden_size=H, num_attention_heads=HEADS, num_hidden_layers=1)
    sublayer = jm.BertModel(config, rngs=None).layers[0].attention
    x, mask = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(B, S, H), (B, 1, 1, S)])
    if key is None:
        return jm.analyze(sublayer, x, mask, wrt=(0, 1))  # the variables and x, not the mask

    def with_dropout(layer, x, mask, key):
        return with_dropout_key(layer, key)(x, mask)

    return jm.analyze(with_dropout, sublayer, x, mask, key, wrt=(0, 1))


@pytest.fixture(scope="module")
def report():
    return analyze()


def test_it_has_six_variables(report):
    assert {each.name: math.prod(each.shape) for each in report.variables} == {
        "attn.qkv_proj.weight": H * 3 * H,
        "attn.qkv_proj.bias": 3 * H,
        "attn.o_proj.weight": H * H,
        "attn.o_proj.bias": H,
        "norm.weight": H,
        "norm.bias": H,
    }


def test_it_has_four_matmuls_and_one_normalization(report):
    report.assert_operations(
        {"softmax()": 1, "normalize()": 1},
        dot_general=4,  # qkv, scores, weighted values, output
        split=1,  # into q, k and v
        add=7,  # the qkv, output and norm biases; the mask; the residual; epsilon; a last slot
        mul=4,  # the scores' scale; the norm's square, reciprocal deviation and scale
        sub=3,  # the softmax's maximum; the norm's mean; that slot, which is an integer
        div=3,  # the softmax's sum; the norm's two means
        reduce_sum=3,  # the same three
        reduce_max=1,
        exp=1,
        rsqrt=1,
    )
    assert [node.name for node in report.graph if not node.is_argument] == [
        *["dot_general", "add", "split"],
        *["dot_general", "mul", "add", "softmax()", "dot_general"],
        *["dot_general", "add", "add", "normalize()", "mul", "add"],
    ]


def without_ones(shape):
    return tuple(size for size in shape if size != 1)


def test_it_saves_only_what_its_gradients_need(report):
    needed = [
        (B * S, H),  # x: for the gradient of the qkv weight
        (3 * H, H),  # the qkv weight: for the gradient of x
        (B, HEADS, S, D),  # q: for the gradient of k
        (B, HEADS, S, D),  # k: for the gradient of q
        (B, HEADS, S, D),  # v: for the gradient of the attention weights
        (B, HEADS, S, S),  # those weights: for the gradient of v, and for the softmax's own
        (B * S, H),  # the attended values: for the gradient of the output weight
        (H, H),  # the output weight: for the gradient of the attended values
        (B, S, H),  # the normalized sum: for the gradient of the scale, and for the norm's own
        (B, S),  # the reciprocal deviation: for the norm's own
        (H,),  # the scale: for the gradient of the normalized sum
    ]
    assert Counter(without_ones(each.shape) for each in report.saved) == Counter(needed)


def test_it_saves_no_more_than_a_hand_built_graph_even_with_dropout(report):
    weights = 3 * H * H + H * H + H
    # Of that graph's four (batch * seq, h), one is the incoming gradient, which we don't count.
    hand_built = 3 * B * S * H + 2 * B * S + 3 * B * S * H + 3 * B * HEADS * S * S + 1 + weights
    for each in (report, analyze(jax.random.key(0))):
        assert sum(tensor.bytes for tensor in each.saved) <= 4 * hand_built
    assert sum(without_ones(each.shape) == (B, HEADS, S, S) for each in report.saved) == 1


def test_its_picture_has_a_box_for_each_step(report):
    labels = [text.get_text() for text in jm.plot_graph(report).axes[0].texts]
    assert sum(label.startswith("dot_general") for label in labels) == 4
    assert f"mask  [{B}, 1, 1, {S}]" in labels
