"""Reinforcement learning as a run: its engine, its rewards, its files, and resuming."""

import asyncio
import json
import math
import os
import signal
import sys

import jax
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.engine.engine import Engine
from jaxmodels.engine.sequence import Sequence
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation, tool_call
from jaxmodels.training import run
from jaxmodels.training.rollouts.batches import BatchShape
from jaxmodels.training.rollouts.episodes import Episode, PromptRow
from jaxmodels.training.rollouts.rewards import Rewards, TrainerState, advantages_of
from tests.common import assert_close, byte_tokenizer, mesh, seeded_llama
from tests.engine.common import compilations
from tests.marks import exhaustive, slow

TOKENIZER = byte_tokenizer()
ROWS = [{"prompt": f"Prompt {n}, which fills two pages of a cache", "n": n} for n in range(6)]
SMALL = {"num_generations": 4, "max_new_tokens": 6, "batch_size": 2, "progress": False}


def policy(devices=None, dtype="float32"):
    model = seeded_llama(devices, dtype, vocab_size=259, num_hidden_layers=1)
    model.generation_config = {"eos_token_id": [2, *range(240, 259)]}
    return model


def low_ids(completion_ids):
    return [np.mean(np.array(ids) < 100) for ids in completion_ids]


def train(model, rows=ROWS, **options):
    return jm.finetune(model, TOKENIZER, rows, **{"rewards": [low_ids]} | SMALL | options)


def abstract(**options):
    config = jm.LlamaConfig(vocab_size=259, num_hidden_layers=1, max_position_embeddings=64)

    def load(abstract):
        assert abstract, "It should have been refused before any weights were loaded."
        model = jm.LlamaForCausalLM(config, rngs=None)
        return jm.add_lora(model, **options) if options else model

    return load


@pytest.mark.slow
def test_it_learns_on_the_arrays_in_training_with_one_set_of_programs(monkeypatch):
    engines, cached, steps = [], [], []
    update_weights, completion, train_step = (
        Engine.update_weights,
        Sequence.completion,
        run.train_step,
    )

    def updating(engine, model):
        engines.append(engine)
        update_weights(engine, model)

    def completing(sequence):
        cached.append(sequence.cached_tokens)
        return completion(sequence)

    def stepping(state, batch, accumulate):
        for engine in engines[-1:]:
            assert {*map(id, jax.tree.leaves(engine.model))} == {*map(id, state.trainable.values())}
            assert not engine._runner.pool
        weights = next(iter(state.trainable.values()))
        result = train_step(state, batch, accumulate=accumulate)
        assert weights.is_deleted()
        steps.append(len(compiled))
        return result

    monkeypatch.setattr(Engine, "update_weights", updating)
    monkeypatch.setattr(Sequence, "completion", completing)
    monkeypatch.setattr(run, "train_step", stepping)
    model = policy()
    # Neither is followed, or the groups' completions would all be the same.
    model.generation_config = {**model.generation_config, "top_k": 1, "num_beams": 2}
    options = {"steps": 50, "eval_every": 50, "learning_rate": 2e-2}
    with compilations() as compiled:
        _, records = train(model, eval_rows=ROWS, num_generations=16, **options)

    before, *updates, after = records
    assert before["eval_reward"] < 0.6 < 0.9 < after["eval_reward"]
    assert max(record["logprob_gap"] for record in updates) < 1e-5
    assert len(set(engines)) == 1
    assert steps[-1] == steps[1]
    assert sorted(cached[:32])[2] >= 32  # only the first of each group computes its whole prompt


@pytest.mark.parametrize("iterations", [exhaustive(1), slow(2)])
def test_a_failing_reward_saves_the_run_which_then_ends_with_the_same_bits(iterations, tmp_path):
    options = {"steps": 6, "learning_rate": 1e-2, "num_iterations": iterations, "beta": 0.1}
    whole, expected = train(policy(), output=tmp_path / "whole", **options)

    def faulty(completion_ids, n, trainer_state):
        if trainer_state.global_step == 4 and n[-1] == bad.setdefault("row", n[-1]):
            raise ZeroDivisionError("oh")
        return low_ids(completion_ids)

    bad, faulty.__name__ = {}, "low_ids"
    with pytest.raises(jm.JaxModelsError, match="after step 4 is saved") as error:
        train(policy(), output=tmp_path / "run", rewards=[faulty], **options)
    assert f"low_ids failed on Row {bad['row'] + 1}, with ZeroDivisionError: oh" in str(error.value)
    assert isinstance(error.value.__cause__, ZeroDivisionError)
    with pytest.raises(jm.JaxModelsError, match=r"temperature was 1\.0, and is now 2"):
        train(policy(), output=tmp_path / "run", temperature=2, **options)

    resumed, records = train(policy(), output=tmp_path / "run", **options)
    jax.tree.map(np.testing.assert_array_equal, resumed.state_dict(), whole.state_dict())
    assert [record["loss"] for record in records] == [record["loss"] for record in expected]
    written, unbroken = ((tmp_path / f / "completions.jsonl").read_text() for f in ("run", "whole"))
    assert written == unbroken
    samples = [json.loads(line) for line in written.splitlines()]
    assert [sample["step"] for sample in samples[::4]] == [*range(1, 7, iterations)]
    assert all(isinstance(sample["completion"], str) for sample in samples)


@pytest.mark.exhaustive
def test_an_evaluation_that_a_reward_stopped_is_made_when_the_run_resumes(tmp_path):
    def faulty(completion_ids, n, trainer_state):
        return [math.nan] * 4 if n[0] < 0 < trainer_state.global_step else low_ids(completion_ids)

    faulty.__name__ = "low_ids"
    options = {"steps": 4, "learning_rate": 1e-2, "num_iterations": 2, "eval_every": 1}
    options["eval_rows"] = [{"prompt": "Held out", "n": -1}]
    with pytest.raises(jm.JaxModelsError, match=r"(?s)Evaluation row 1.*after step 2 is saved"):
        train(policy(), output=tmp_path, rewards=[faulty], **options)
    resumed, whole = train(policy(), output=tmp_path, **options), train(policy(), **options)
    for records in (resumed.metrics, whole.metrics):
        assert [record["step"] for record in records if "eval_reward" in record] == [0, 2, 4]
    assert resumed.metrics[-2]["loss"] == whole.metrics[-2]["loss"]


@pytest.mark.exhaustive
def test_a_run_that_is_terminated_while_it_samples_ends_with_the_same_bits(tmp_path):
    def terminating(completion_ids, trainer_state):
        if trainer_state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return low_ids(completion_ids)

    terminating.__name__ = "low_ids"
    options = {"steps": 5, "learning_rate": 1e-2}
    with pytest.raises(KeyboardInterrupt):
        train(policy(), output=tmp_path, rewards=[terminating], **options)
    resumed, whole = train(policy(), output=tmp_path, **options), train(policy(), **options)
    jax.tree.map(
        np.testing.assert_array_equal, resumed.model.state_dict(), whole.model.state_dict()
    )


@pytest.mark.exhaustive
def test_a_run_is_saved_only_between_two_batches(tmp_path):
    def crash(record):
        if record["step"] == 5:
            raise SystemError

    options = {"steps": 6, "learning_rate": 1e-2, "num_iterations": 3, "save_every": 2}
    with pytest.raises(SystemError):
        train(policy(), output=tmp_path, callback=crash, **options)
    assert [path.name for path in (tmp_path / "training-state").iterdir()] == ["3"]
    resumed, whole = train(policy(), output=tmp_path, **options), train(policy(), **options)
    jax.tree.map(
        np.testing.assert_array_equal, resumed.model.state_dict(), whole.model.state_dict()
    )


@pytest.mark.parametrize(
    "sizes", [exhaustive({"dp": 3}), exhaustive({"tp": 2, "fsdp": 2, "cp": 2})], ids=str
)
def test_no_mesh_changes_what_is_sampled(sizes):
    drawn = []

    def recording(completion_ids):
        drawn.append(completion_ids)
        return low_ids(completion_ids)

    for devices in (None, mesh(**sizes)):
        train(policy(devices), rewards=[recording], steps=1)
    assert drawn[0] == drawn[1]
    assert len({tuple(ids) for ids in drawn[0]}) == 8


@pytest.mark.parametrize(
    ("quantize", "dtype", "gap"),
    [
        slow("int8", "float32", 1e-4),
        exhaustive("int4", "float32", 1e-4),
        exhaustive(None, "bfloat16", 0.02),
    ],
)
def test_the_sampler_agrees_with_the_trainer_however_weights_are_stored(
    quantize, dtype, gap, folder
):
    jm.save(policy(), folder.parent / "policy")
    model = jm.load(folder.parent / "policy", quantize=quantize, dtype=dtype, scan_layers=True)
    options = {"steps": 3, "learning_rate": 1e-2, "beta": 0.1, "rematerialize": True}
    counts = []
    with compilations() as compiled:
        _, records = train(
            jm.add_lora(model), callback=lambda _: counts.append(len(compiled)), **options
        )
    assert counts[1] == counts[2]
    assert max(record["logprob_gap"] for record in records) < gap
    assert records[0]["kl"] == 0 < records[-1]["kl"]


@pytest.mark.exhaustive
def test_it_says_when_no_group_teaches_anything(capsys):
    train(policy(), rewards=[lambda prompts: [1] * len(prompts)], steps=6, progress=True)
    assert capsys.readouterr().err.count("all completions got the same reward") == 1


@pytest.mark.exhaustive
def test_it_says_when_every_completion_is_masked(capsys):
    model = policy()
    model.generation_config = {"eos_token_id": []}
    train(model, steps=2, mask_truncated_completions=True, progress=True)
    assert capsys.readouterr().err.count("ran out of tokens") == 1


@pytest.mark.exhaustive
def test_a_reward_model_can_be_the_reward_also_of_fewer_held_out_completions(folder):
    jm.save(policy(), folder.parent / "policy")
    head = {"architecture": "ForSequenceClassification", "labels": ["reward"], "fresh": "head"}
    scorer, given = jm.load(folder.parent / "policy", **head), []

    def preferred(prompts, completions):
        chats = [prompt + reply for prompt, reply in zip(prompts, completions, strict=True)]
        given.append([each.logits[0] for each in jm.classify(scorer, TOKENIZER, chats)])
        return given[-1]

    rows = [{"prompt": [{"role": "user", "content": text}]} for text in "ab"]
    options = {"eval_rows": rows[:1], "num_generations_eval": 3, "steps": 1}
    _, (before, update, _) = train(policy(), rows, rewards=[preferred], **options)
    assert [*map(len, given)] == [3, 8, 3]
    assert_close([before["eval_reward"], update["reward"]], [*map(np.mean, given[:2])])


# Rewards.

EPISODES = [
    Episode(PromptRow(f"Row {n}", {"prompt": [], "n": n}, [1]), [n], completion="a") for n in (1, 2)
]


def scores(*functions, weights=None):
    rewards = Rewards(functions, weights, ["n", "absent"])
    result = rewards.score(EPISODES, TrainerState(0, 1, 0))
    return rewards.totals(result), result


def test_async_rewards_run_together_even_within_a_running_loop():
    arrived = asyncio.Event()

    async def waiting(n, log_metric, **_):
        await asyncio.wait_for(arrived.wait(), 10)
        log_metric("depth", 3)
        return np.array(n)

    async def arriving(prompts, absent, completion_ids):
        arrived.set()
        prompts[0].append("changed")
        completion_ids[0].clear()
        return [absent[0], True]

    async def as_in_a_notebook():
        return scores(waiting, arriving, weights=[2, 0.5])

    totals, result = asyncio.run(as_in_a_notebook())
    assert (totals.tolist(), result.metrics) == ([2, 4.5], {"depth": 3})
    assert (EPISODES[0].prompt.columns["prompt"], EPISODES[0].ids) == ([], [1])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([0, math.nan], "gave nan for Row 2"),
        ([-math.inf, 0], "gave -inf for Row 1"),
        ([0, "1"], "gave '1' for Row 2"),
        ([[1], [2]], r"gave \[1\] for Row 1"),
        ([1], "a number for each of 2 completions"),
        (1.0, "must return a list"),
    ],
)
def test_a_reward_that_is_no_finite_number_names_its_row(result, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        scores(lambda: result)


async def exiting_later():
    sys.exit(3)


@pytest.mark.parametrize("function", [lambda: sys.exit(3), exiting_later], ids=["plain", "async"])
def test_a_function_that_exits_has_only_failed(function):
    with pytest.raises(jm.JaxModelsError, match=r"failed on Row 1.*SystemExit\(3\)"):
        scores(function)


def test_advantages_leave_out_what_no_reward_applies_to():
    nan = math.nan
    rewards = np.array([[1, nan, 3], [0.1, 0.1, 0.1], [nan, nan, 5], [nan, nan, nan]])
    expected = np.zeros((4, 3))
    expected[0] = [-1, 0, 1]
    assert_close(advantages_of(rewards, "none"), expected, 0)
    assert_close(advantages_of(rewards, "group"), expected / (2**0.5 + 1e-4), 1e-7)
    deviation = np.std([1, 3, 0.1, 0.1, 0.1, 5], ddof=1)
    assert_close(advantages_of(rewards, "batch"), expected / (deviation + 1e-4), 1e-7)


def test_a_batch_has_room_for_every_episode_at_its_longest():
    rng = np.random.default_rng(0)
    for episodes, longest, replicas, accumulate, budget in rng.integers(
        1, [99, 999, 5, 5, 9999], (200, 5)
    ):
        shape = BatchShape.holding(
            episodes, longest, replicas=replicas, accumulate=accumulate, budget=budget
        )
        assert shape.microbatches * shape.rows * (shape.length // longest) >= episodes
        assert shape.rows % replicas == 0


def tool():
    """It does nothing."""


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"rewards": None}, "num_generations is for training with rewards"),
        (ROWS, {"rewards": ["low_ids"]}, "rewards must be a list of functions"),
        (ROWS, {"rewards": [lambda answer: 0]}, "missing a required argument: 'answer'.*, n"),
        (ROWS, {"num_generations": 1}, "num_generations must be at least 2"),
        (ROWS, {"temperature": 0}, "temperature must be above 0"),
        (ROWS, {"top_k": 1}, "top_k must be 0, or at least 2"),
        (ROWS, {"reward_weights": [1, 2]}, "one for each of 1 rewards"),
        (ROWS, {"max_completion_length": 3}, "are one option"),
        (ROWS, {"packing": True}, "always packed"),
        (ROWS, {"max_length": 32}, "prompts are never cut"),
        (ROWS, {"dpo_beta": 0.1}, "dpo_beta is for rows with chosen"),
        (ROWS, {"loss": jm.dpo_loss}, "your loss would ignore rewards"),
        (ROWS, {"router_aux_loss_coef": 0.1}, "for a mixture"),
        (ROWS, {"tools": [tool]}, "Row 1 has a plain text as its prompt"),
        (
            [{"prompt": [{"role": "user", "content": "a"}]}],
            {"tools": [tool]},
            "leaves out the tools",
        ),
        ([{"prompt": [{"role": "assistant", "content": "a"}]}], {}, "ends in the assistant's"),
        ([{"prompt": "a" * 63}], {}, "has a prompt of 64 tokens"),
        ([{"prompt": "a", "image": "a.png"}], {}, "has the key 'image'"),
        ([{"question": "a"}], {}, "--column prompt=question"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(rows, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        train(abstract(), rows, **options)


def test_prompts_without_rewards_and_lora_with_dropout_are_refused():
    with pytest.raises(jm.JaxModelsError, match="A prompt alone needs rewards"):
        jm.finetune(abstract(), TOKENIZER, ROWS)
    with pytest.raises(jm.JaxModelsError, match="would disagree with the sampler"):
        train(abstract(dropout=0.1))


def test_a_template_that_does_not_stop_before_a_result_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.content }}"
        "{{ '</s>' if m.role == 'tool' }}{% endfor %}"
    )
    chats = ChatEncoder(tokenizer)
    prompt = chats.prompt(Conversation.parse([{"role": "user", "content": "a"}]))
    with pytest.raises(jm.JaxModelsError, match="a token at which the model stops"):
        chats.after_calls(prompt, [tool_call("f", {})], [{"role": "tool", "content": "b"}], [2])


def test_a_plan_counts_the_larger_of_sampling_and_learning():
    shared = {"sequence_length": 4096, "dtype": "bfloat16", "tp": 8}
    options = {"train": "all", "rematerialize": True, **shared}
    # 16,384 tokens make a microbatch.
    learning = jm.plan("llama-3-8b", batch_size=64, accumulate=16, **options)
    plan = jm.plan("llama-3-8b", batch_size=8, num_generations=8, **options)
    assert (plan.total, plan.activations) == (learning.total, learning.activations)
    assert plan.cache == 64 * 4096 * 32 * 2 * 128 * 2  # one head of keys and values in each layer
    assert "8 x 8 completions" in str(plan)

    larger = jm.plan("llama-3-8b", batch_size=128, num_generations=8, beta=0.1, **options)
    sampling = jm.plan("llama-3-8b", batch_size=1024, **shared)
    kept = 2 * learning.weights + learning.optimizer_state
    assert larger.total == kept + sampling.cache + sampling.activations
