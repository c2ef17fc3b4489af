"""Any family, on any mesh over all six axes, computes what it does on one device.

That one device agrees with transformers is for tests/models to show.
"""

import dataclasses
import math
from collections import defaultdict

import jax
import numpy as np
import optax
import pytest

import jaxmodels as jm
from jaxmodels.modeling.registry import registered_classes
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.models.mixtral import MixtralForCausalLM
from tests.common import assert_close, seeded, token_ids

AXES = ("tp", "dp", "fsdp", "ep", "cp", "pp")
OPTIONS = {
    "vocab_size": 53,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "rotary_dim": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "full_attn_idxs": (1,),
    "block_multiple_of": 2,
    "local_attention": 6,
    "intermediate_size": 14,
    "moe_intermediate_size": 10,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "mlp_only_layers": (1,),
    "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
    "router_jitter_noise": 0.1,
    "no_rope_layer_interval": 2,
}
FAMILIES = sorted(
    (
        cls
        for cls in registered_classes()
        if cls.__module__.startswith("jaxmodels")
        and type(cls.task).__name__ in ("NextToken", "MaskedToken")
        and not issubclass(cls, VisionLanguageModel)
    ),
    key=lambda cls: cls.__name__,
)


def config_of(cls, layers):
    fields = {field.name for field in dataclasses.fields(cls.config_class) if field.init}
    options = {name: value for name, value in OPTIONS.items() if name in fields}
    if "sliding_window" in fields and cls is not jm.LlamaForCausalLM:
        options["sliding_window"] = 5
    return cls.config_class(**options, num_hidden_layers=layers)


def draw(seed):
    rng = np.random.default_rng(seed)
    mixtures = [cls for cls in FAMILIES if hasattr(cls.config_class, "num_experts")]
    cls = rng.choice(mixtures if seed % 3 == 0 else FAMILIES)
    sizes = dict.fromkeys(AXES, 1)
    for axis in rng.permutation([a for a in AXES if a != "ep" or cls in mixtures]):
        room = 8 // math.prod(sizes.values())
        sizes[axis] = int(rng.choice([n for n in (1, 2, 2, 2, 2, 3, 4) if n <= room]))
    return {
        "cls": cls,
        "sizes": {axis: size for axis, size in sizes.items() if size > 1},
        "layers": max(sizes["pp"], int(rng.integers(1, 4))),
        "rows": int(rng.integers(1, 6)),
        "length": int(rng.integers(5, 20)),
        "packed": bool(rng.integers(2)),
        "sequence_parallel": sizes["tp"] > 1 and bool(rng.integers(2)),
        "rematerialize": bool(rng.integers(2)),
    }


def batch_of(model, rows, length, packed):
    rng = np.random.default_rng(rows * length)
    ids, steps = token_ids(rows, length, vocab_size=53), np.arange(length)
    cuts = rng.integers(1, length - 2, (rows, 1))
    if packed:
        first = 0 if predicts_next_token(model) else 1  # some encoders' positions start later
        positions = first + np.where(steps < cuts, steps, steps - cuts)
        return {"input_ids": ids, "position_ids": positions, "labels": ids}
    mask = np.where(rng.integers(2, size=(rows, 1)), steps >= cuts, steps < length - cuts)
    return {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}


def after_steps(model, batch, rematerialize):
    """With a rate of 1, the first step's change is the gradient."""
    state = jm.TrainState.create(model, optax.sgd(1.0), rematerialize=rematerialize)
    state, metrics = jm.train_step(state, batch)
    weights = state.model.state_dict()
    return metrics["loss"], weights, jm.train_step(state, batch)[0]


def assert_replicas_are_identical(tree):
    for array in jax.tree.leaves(tree):
        replicas = defaultdict(set)
        for shard in array.addressable_shards:
            replicas[str(shard.index)].add(np.asarray(shard.data).tobytes())
        assert all(len(each) == 1 for each in replicas.values())


def check(cls, sizes, layers, rows, length, packed, sequence_parallel, rematerialize):
    alone = seeded(cls, config_of(cls, layers))
    rules = jm.Rules(residual="tp" if sequence_parallel else None)
    model = jm.reshard(alone, jm.make_mesh(**sizes), rules=rules)
    batch = batch_of(model, rows, length, packed)
    inputs = {name: x for name, x in batch.items() if name != "labels"}
    ours, theirs = (each(**inputs, output_hidden_states=True) for each in (model, alone))
    jax.tree.map(assert_close, ours, theirs)

    loss, weights, state = after_steps(model, batch, rematerialize)
    expected_loss, expected, _ = after_steps(alone, batch, False)
    assert_close(loss, expected_loss)
    jax.tree.map(assert_close, weights, expected)
    assert_replicas_are_identical(state.trainable)


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize(
    ("cls", "sizes", "layers", "options"),
    [
        (
            MixtralForCausalLM,
            {"ep": 2, "fsdp": 2, "tp": 2},
            1,
            {"packed": True, "sequence_parallel": True, "rematerialize": True},
        ),
        (
            jm.BertForMaskedLM,
            {"cp": 2, "pp": 2, "dp": 2},
            2,
            {"packed": False, "sequence_parallel": False, "rematerialize": False},
        ),
    ],
    ids=["a mixture", "an encoder"],
)
def test_logits_loss_and_gradients_are_those_of_one_device(cls, sizes, layers, options):
    check(cls, sizes, layers, rows=3, length=9, **options)


@pytest.mark.exhaustive
@pytest.mark.wheel
@pytest.mark.parametrize("seed", range(48))
def test_that_holds_for_a_family_and_a_mesh_that_are_drawn_at_random(seed):
    print(case := draw(seed))
    check(**case)
