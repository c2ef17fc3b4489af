"""Other routers and experts than the usual, written around `jm.Experts` as a user would."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import jaxmodels as jm
from jaxmodels.layers.context import Context
from jaxmodels.modeling.file_layout import file_layout
from jaxmodels.sharding.layout import DeviceType, Layout
from jaxmodels.sharding.parameters import Builder
from jaxmodels.sharding.tensors import Tensor, fill
from tests.common import assert_close, mesh
from tests.references import randomized

WIDTH, INNER, COUNT, GROUPS, TOP_K = 12, 7, 9, 3, 2
X = np.float32(np.random.default_rng(0).normal(size=(2, 5, WIDTH)))
swiglu = partial(jm.GatedFeedForward, width=WIDTH, inner_width=INNER, activation="silu", bias=False)


class GroupedSigmoidMixture(nnx.Module):
    """DeepSeek-V3's. The correction bias steers the choice, and two groups are chosen first."""

    def __init__(self, make):
        self.gate = jm.router_layer(make, WIDTH, COUNT, bias=False)
        self.e_score_correction_bias = make.statistic(0, [jm.Axis("router", COUNT)])
        self.experts = jm.Experts(make, swiglu, num_experts=COUNT, top_k=TOP_K)
        self.shared_experts = swiglu(make)

    def __call__(self, x, context):
        scores = jax.nn.sigmoid(self.gate(x, jnp.float32))
        grouped = (scores + self.e_score_correction_bias[...]).reshape(*x.shape[:2], GROUPS, -1)
        _, groups = jm.top_experts(jm.top_experts(grouped, 2)[0].sum(-1), 2)
        is_open = (groups[..., None] == jnp.arange(GROUPS)).any(-2)
        eligible = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
        _, chosen = jm.top_experts(eligible, TOP_K)
        gates = (jax.nn.one_hot(chosen, COUNT) * scores[..., None, :]).sum(-1)
        gates = 2.5 * gates / gates.sum(-1, keepdims=True)
        routed = self.experts.partial(x, gates, chosen, context)
        return (routed + self.shared_experts.partial(x)).total()


class GatedInputMixture(nnx.Module):
    """Llama 4's. The sigmoid of a chosen logit scales that expert's input."""

    def __init__(self, make):
        self.router = jm.router_layer(make, WIDTH, COUNT, bias=False)
        self.experts = jm.Experts(make, swiglu, num_experts=COUNT, top_k=TOP_K, gate_inputs=True)
        self.shared_expert = swiglu(make)

    def __call__(self, x, context):
        logits, chosen = jm.top_experts(self.router(x, jnp.float32), TOP_K)
        return self.experts(x, jax.nn.sigmoid(logits), chosen, context) + self.shared_expert(x)


def deepseek():
    config = transformers.DeepseekV3Config(
        hidden_size=WIDTH,
        moe_intermediate_size=INNER,
        n_routed_experts=COUNT,
        n_group=GROUPS,
        topk_group=2,
        num_experts_per_tok=TOP_K,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    reference = randomized(DeepseekV3MoE(config))
    reference.gate.e_score_correction_bias.copy_(torch.linspace(-0.9, -0.5, COUNT))
    return reference


def llama4():
    config = transformers.Llama4TextConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_local_experts=COUNT,
        num_experts_per_tok=TOP_K,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    return randomized(Llama4TextMoe(config))


def builder(**sizes):
    return Builder(Layout.resolve(mesh(**sizes), jm.Rules(), 1, 1), np.dtype("float32"), None)


def with_weights(layer, reference, transposed):
    names = jm.CheckpointNames(
        renames={
            r"^(experts\.\d+\.)(gate|up)_proj": r"\1\2_half",
            r"^(experts\.\d+\.)down_proj": r"\1down",
            "^e_score": "gate.e_score",
        },
        fused={"gate_up": ("gate_half", "up_half")},
        transposed=("gate_up", "down") if transposed else (),
        stacked=("experts",),
        final_renames={r"^(experts\.\w+)\.weight": r"\1_proj"},
    )
    stored = reference.state_dict()
    tensors = {}
    for name, wanted in file_layout(layer, names).items():
        array = stored[name].numpy()
        tensors |= wanted.split(Tensor(array.shape, array.dtype, array.view))
    return fill(layer, tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"), [(GroupedSigmoidMixture, deepseek), (GatedInputMixture, llama4)]
)
def test_other_routers_give_transformers_result_and_gradient(ours, theirs):
    reference = theirs()
    layer = with_weights(ours(builder(ep=2, tp=2)), reference, transposed=theirs is llama4)
    x = torch.tensor(X, requires_grad=True)
    expected = reference(x)
    expected = expected[0].reshape(X.shape) if theirs is llama4 else expected
    expected.sin().sum().backward()

    def call(layer, x):
        return layer(x, Context.unpadded(*x.shape[:2], is_causal=True))

    def loss(x, layer):
        y = call(layer, x)
        return jnp.sin(y).sum(), y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(X, layer)
    assert_close(y, expected)
    assert_close(gradient, x.grad)
    if ours is GroupedSigmoidMixture:
        kinds = [collective.kind for collective in jm.analyze(call, layer, X).collectives]
        assert kinds.count("all-reduce") == 1  # for the routed and the shared experts together


@pytest.mark.parametrize(
    ("platform", "seq"), [("cpu", 5), ("gpu", 1), ("gpu", 5), ("tpu", 5)], ids=str
)
def test_each_platforms_kernel_adds_an_experts_biases_once_under_tp(platform, seq, monkeypatch):
    """The native, gathered, batched and ragged kernels, with an expert that has no gate."""
    monkeypatch.setattr(Layout, "device_type", DeviceType(platform))
    expert = partial(jm.FeedForward, width=WIDTH, inner_width=INNER, activation="relu2")
    experts = jm.Experts(builder(ep=2, tp=2), expert, num_experts=COUNT, top_k=TOP_K)
    rng = np.random.default_rng(0)
    weights = {
        name: np.float32(rng.normal(0, 0.3, tensor.shape))
        for name, tensor in file_layout(experts, jm.CheckpointNames()).items()
    }
    experts = fill(experts, {n: Tensor(x.shape, x.dtype, x.view) for n, x in weights.items()})
    x = X[:, :seq]
    chosen = rng.random((2, seq, COUNT)).argsort()[..., :TOP_K]
    gates = np.float32(rng.random(chosen.shape))

    expected = np.zeros_like(x)
    for (row, token, rank), number in np.ndenumerate(chosen):
        up, down = (f"{number}.{name}_proj" for name in ("up", "down"))
        inner = np.maximum(weights[f"{up}.weight"] @ x[row, token] + weights[f"{up}.bias"], 0) ** 2
        result = weights[f"{down}.weight"] @ inner + weights[f"{down}.bias"]
        expected[row, token] += gates[row, token, rank] * result
    context = Context.unpadded(2, seq, is_causal=True)
    assert_close(jax.jit(lambda experts: experts(x, gates, chosen, context))(experts), expected)


def test_what_dispatch_would_get_wrong_is_refused():
    class NormalizedExpert(jm.FeedForward):
        def __call__(self, x):
            return jnp.tanh(super().__call__(x))

    expert = partial(NormalizedExpert, width=WIDTH, inner_width=INNER, activation="relu")
    with pytest.raises(jm.JaxModelsError, match="override inner in place of __call__"):
        jm.Experts(builder(), expert, num_experts=COUNT, top_k=TOP_K)
    experts = jm.Experts(builder(), swiglu, num_experts=COUNT, top_k=TOP_K)
    with pytest.raises(jm.JaxModelsError, match=r"must have the shape \(2, 5, 2\)"):
        experts(X, np.ones((2, 5, COUNT)), np.ones((2, 5, TOP_K), int), None)
