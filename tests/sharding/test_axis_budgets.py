"""The collectives of `ep`, `cp`, `pp` and sequence parallelism, as docs/sharding.md lists them."""

import pytest

import jaxmodels as jm
from jaxmodels.models.deepseek_v3 import DeepseekV3Config, DeepseekV3Model
from jaxmodels.models.lfm2 import Lfm2Config, Lfm2Model
from jaxmodels.models.mixtral import MixtralConfig, MixtralForCausalLM
from jaxmodels.models.nemotron_h import NemotronHConfig, NemotronHModel
from jaxmodels.models.qwen3_5.text import Qwen3_5TextConfig, Qwen3_5TextModel
from jaxmodels.planning import programs
from tests.common import mesh, traffic
from tests.marks import exhaustive, slow

WIDTH, KEYS, ROWS, LENGTH, LAYERS = 64, 32, 8, 16, 2
SIZES = {"vocab_size": 128, "hidden_size": WIDTH, "intermediate_size": 96}
SIZES |= {"num_hidden_layers": LAYERS, "num_attention_heads": 8, "num_key_value_heads": 4}
STREAM = ROWS * LENGTH * WIDTH * 4  # the bytes of a whole batch's hidden states


def llama(rules=None, **sizes):
    return jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES), rngs=None, mesh=mesh(**sizes), rules=rules)


def mixtral(**sizes):
    return MixtralForCausalLM(MixtralConfig(**SIZES), rngs=None, mesh=mesh(**sizes))


def forward(model):
    return traffic(programs.forward_pass(model.model, ROWS, LENGTH))


def test_tokens_go_out_to_the_experts_once_and_come_back_once():
    choices = ROWS * LENGTH * 2 * 2 * 4  # two experts for each token, each with its gate
    assert forward(mixtral(ep=4)) == {
        ("all-gather", "ep"): LAYERS * (STREAM + choices),
        ("reduce-scatter", "ep"): LAYERS * STREAM // 4,
    }


def test_cp_gathers_keys_and_values_and_trades_half_of_the_queries():
    assert forward(llama(cp=4)) == {
        ("all-gather", "cp"): LAYERS * 2 * STREAM * KEYS // WIDTH,
        ("collective-permute", "cp"): LAYERS * 2 * STREAM // 4 // 2,
    }
    assert traffic(programs.decode_step(llama(cp=4), ROWS, LENGTH)) == {}


def convolutions(**sizes):
    config = Lfm2Config(**SIZES, full_attn_idxs=(), block_multiple_of=8)
    model = Lfm2Model(config, rngs=None, mesh=mesh(**sizes))
    return traffic(programs.forward_pass(model, ROWS, LENGTH))


def test_a_convolution_block_has_the_two_all_reduces_of_any_other():
    assert convolutions(tp=4) == {("all-reduce", "tp"): (1 + 2 * LAYERS) * STREAM}


def test_under_cp_a_convolution_sends_only_the_tokens_at_each_edge():
    two_tokens = ROWS * 2 * (WIDTH * 4 + 1)  # each with whether it begins a document
    assert convolutions(cp=4) == {("collective-permute", "cp"): LAYERS * two_tokens}


@pytest.mark.parametrize(("groups", "small_sums"), [slow(4, 0), slow(1, 2 * 8 + 1)])
def test_mamba2_adds_small_all_reduces_only_where_a_group_spans_devices(groups, small_sums):
    """Those are of B and C, which have 8 channels each, and of the norm's sum of squares."""
    sizes = {"mamba_num_heads": 8, "mamba_head_dim": 4, "ssm_state_size": 8, "n_groups": groups}
    config = NemotronHConfig(**SIZES, **sizes, layer_types=("linear_attention",) * LAYERS)
    model = NemotronHModel(config, rngs=None, mesh=mesh(tp=4))
    sent = traffic(programs.forward_pass(model, ROWS, LENGTH))
    assert sent == {("all-reduce", "tp"): STREAM + LAYERS * STREAM * (WIDTH + small_sums) // WIDTH}


@pytest.mark.slow
def test_a_block_with_the_gated_delta_rule_has_two_all_reduces():
    sizes = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    config = Qwen3_5TextConfig(**SIZES, **sizes, layer_types=("linear_attention",) * LAYERS)
    model = Qwen3_5TextModel(config, rngs=None, mesh=mesh(tp=4))
    sent = traffic(programs.forward_pass(model, ROWS, LENGTH))
    assert sent == {("all-reduce", "tp"): (1 + 2 * LAYERS) * STREAM}


@pytest.mark.slow
def test_a_block_with_latent_attention_has_two_all_reduces():
    sizes = SIZES | {"num_key_value_heads": 8, "kv_lora_rank": 16, "q_lora_rank": 16}
    config = DeepseekV3Config(**sizes, first_k_dense_replace=LAYERS)
    model = DeepseekV3Model(config, rngs=None, mesh=mesh(tp=4))
    sent = traffic(programs.forward_pass(model, ROWS, LENGTH))
    assert sent == {("all-reduce", "tp"): (1 + 2 * LAYERS) * STREAM}


def test_sequence_parallelism_turns_each_all_reduce_into_its_two_halves():
    assert forward(llama(jm.Rules(residual="tp"), tp=4)) == {
        ("all-gather", "tp"): 2 * LAYERS * STREAM,
        ("reduce-scatter", "tp"): (1 + 2 * LAYERS) * STREAM // 4,
    }


def test_a_stage_sends_one_microbatch_at_each_tick():
    assert forward(llama(pp=2)) == {
        ("collective-permute", "pp"): (ROWS + 1) * STREAM // ROWS,
        ("all-reduce", "pp"): STREAM,  # the last stage's output, for the head
    }


@pytest.mark.parametrize(
    "sizes",
    [
        slow({"ep": 2, "cp": 2, "pp": 2}),
        *(exhaustive({axis: 2, "tp": 2}) for axis in ("ep", "cp", "pp")),
    ],
)
def test_training_gathers_no_weight(sizes):
    step = programs.train_step(mixtral(**sizes), ROWS, LENGTH)
    jm.analyze(step.function, *step.args).assert_no_gathered_weights()
