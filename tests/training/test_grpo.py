"""GRPO against trl, whose trainer is made to sample the completions that ours did."""

import copy
from functools import partial

import datasets
import optax
import peft
import pytest
import torch
import transformers
import trl

import jaxmodels as jm
from jaxmodels.engine.sequence import Sequence
from tests.common import assert_close, byte_tokenizer, mesh
from tests.marks import exhaustive, slow
from tests.references import build, randomized, read_by_transformers
from tests.text.published import tokenizer_of
from tests.training.rollouts import forcing, soon_ending

RATE = 0.02
TEXTS = [{"prompt": "One, two", "target": 90}, {"prompt": "A longer prompt, then", "target": 160}]
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in TEXTS]


def nearness(completion_ids, target, **_):
    return [-abs(ids[0] - aim) / 100 for ids, aim in zip(completion_ids, target, strict=True)]


def odd_length(completions, **_):
    """It doesn't apply to every completion."""
    return [
        len(str(completion)) / 9 if len(str(completion)) % 2 else None for completion in completions
    ]


def trls_run(reference, tokenizer, rows, turns, folder, *, steps, rewards, tools=None, **options):
    """`turns` has the completions for each prompt's ids. Returns the log of each step."""

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, images, num_generations):
            return [list(turns[tuple(ids)].pop(0)) for ids in prompt_ids], None, None

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    options |= {"max_steps": steps, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0}
    options |= {"per_device_train_batch_size": len(rows) * options["num_generations"]}
    optimizer = torch.optim.SGD([p for p in reference.parameters() if p.requires_grad], RATE)
    trainer = Replaying(
        reference,
        rewards,
        trl.GRPOConfig(str(folder), lr_scheduler_type="constant", disable_tqdm=True, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        optimizers=(optimizer, None),
        tools=tools,
    )
    trainer.train()
    assert not any(turns.values())
    return trainer.state.log_history[:steps]


def our_run(model, tokenizer, rows, monkeypatch, **options):
    """Also returns each turn that was sampled, by the ids of its prompt."""
    turns, completion_of = {}, Sequence.completion

    def recording(sequence):
        turn = sequence.request.place, sequence.new_ids()
        turns.setdefault(tuple(sequence.request.prompt.ids), []).append(turn)
        return completion_of(sequence)

    monkeypatch.setattr(Sequence, "completion", recording)
    options |= {"optimizer": optax.sgd(RATE), "eval_fraction": 0, "progress": False}
    trained, records = jm.finetune(model, tokenizer, rows, batch_size=len(rows), **options)
    return trained, records, {prompt: [ids for _, ids in each] for prompt, each in turns.items()}


def assert_same_run(records, logs, trained, reference, *, are_clipped=False):
    names = {"loss": "loss", "reward": "reward", "reward_std": "reward_std", "entropy": "entropy"}
    names |= {"clip_ratio": "clip_ratio/region_mean", "kl": "kl", "grad_norm": "grad_norm"}
    names |= {"completion_length": "completions/mean_length", "tool_calls": "tools/call_frequency"}
    for record, log in zip(records, logs, strict=True):
        assert record["logprob_gap"] < 1e-5
        for ours, theirs in names.items():
            if theirs in log:
                assert record[ours] == pytest.approx(log[theirs], abs=1e-4), ours
    assert records[0]["grad_norm"] > 0.01
    assert any(record["clip_ratio"] for record in records) == are_clipped
    if isinstance(reference, peft.PeftModel):
        trained, reference = jm.merge_lora(trained), reference.merge_and_unload()
    ours = read_by_transformers(trained, reference).state_dict()
    for name, weight in reference.state_dict().items():
        assert_close(ours[name], weight, 2e-6)


ALL_OPTIONS = {
    "loss_type": "grpo",
    "importance_sampling_level": "sequence",
    "num_iterations": 2,
    "epsilon": 0.02,
    "epsilon_high": 0.05,
    "beta": 0.5,
    "temperature": 0.7,
    "reward_weights": [1.0, 0.3],
}
DR_GRPO = {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True}


@pytest.mark.parametrize(
    ("rows", "options", "sizes"),
    [
        slow(CHATS, {}, {}),
        slow(TEXTS, ALL_OPTIONS, {"tp": 2, "dp": 2}),
        slow(TEXTS, DR_GRPO | {"num_iterations": 2, "epsilon": 0.05, "top_k": 250}, {}),
        exhaustive(
            CHATS, ALL_OPTIONS | {"importance_sampling_level": "token"}, {"fsdp": 2, "cp": 2}
        ),
        exhaustive(TEXTS, {"scale_rewards": "batch", "beta": 0.1}, {"pp": 2, "tp": 3}),
    ],
    ids=["defaults", "grpo", "dr_grpo", "fsdp and cp", "pp"],
)
def test_the_steps_are_trls_on_the_same_completions(rows, options, sizes, tmp_path, monkeypatch):
    reference = soon_ending(build(vocab_size=259, num_hidden_layers=sizes.get("pp", 1)))
    reference.save_pretrained(tmp_path / "model")  # from which trl loads its reference
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model, tokenizer = jm.load(reference, mesh=mesh(**sizes)), byte_tokenizer()
    options = options | {"rewards": [nearness, odd_length], "num_generations": 5, "steps": 2}
    options["max_completion_length"] = 12
    trained, records, turns = our_run(model, tokenizer, rows, monkeypatch, accumulate=3, **options)
    assert 0 < records[0]["truncated"] < 1

    logs = trls_run(reference, tokenizer, rows, turns, tmp_path, **options)
    if options.get("importance_sampling_level") == "sequence":
        del logs[1]["clip_ratio/region_mean"]  # which is then a share of completions, not of tokens
    assert_same_run(records, logs, trained, reference, are_clipped="epsilon" in options)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        slow("lfm2", {}),
        exhaustive("qwen3_moe", {"ep": 2}),
        exhaustive("gemma2", {"tp": 2}),
        exhaustive("qwen3_5_text", {"tp": 2}),
    ],
    ids=str,
)
def test_lora_on_other_kinds_of_model_is_trls(family, sizes, tmp_path, monkeypatch):
    entries = {
        "lfm2": {"layer_types": ["conv", "full_attention"]},
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
        "gemma2": {"sliding_window": 6, "final_logit_softcapping": 3.0},
        "qwen3_5_text": {
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
            **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8),
        },
    }[family]
    reference = soon_ending(build(family, vocab_size=259, **entries))
    reference.set_attn_implementation("eager")
    model, tokenizer = jm.load(reference, mesh=mesh(**sizes)), byte_tokenizer()
    reference = peft.get_peft_model(reference, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    randomized(torch.nn.ParameterList(p for p in reference.parameters() if p.requires_grad))
    reference.save_pretrained(tmp_path / "adapter")
    model = jm.load_lora(model, tmp_path / "adapter")

    options = {"rewards": [nearness], "num_generations": 4, "max_completion_length": 9, "steps": 2}
    options |= {"beta": 0.2, "temperature": 1.3}
    trained, records, turns = our_run(model, tokenizer, TEXTS, monkeypatch, **options)
    logs = trls_run(reference, tokenizer, TEXTS, turns, tmp_path, **options)
    assert_same_run(records, logs, trained, reference)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def add_later(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


@pytest.mark.exhaustive
def test_an_async_tool_is_called_for_no_more_rounds_than_are_allowed(monkeypatch):
    tokenizer = tokenizer_of("qwen3")
    call = '<tool_call>\n{"name": "add_later", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    ids = tokenizer.encode(call + "<|im_end|>", add_special_tokens=False)
    forcing(monkeypatch, lambda place: ids)
    results = []

    def recording(completions):
        results.extend([m["content"] for m in each if m["role"] == "tool"] for each in completions)
        return [0.0, 1.0]

    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    options = {"tools": [add_later], "max_tool_calling_iterations": 2, "num_generations": 2}
    model = jm.load(build(**sizes))
    our_run(model, tokenizer, CHATS[:1], monkeypatch, rewards=[recording], steps=1, **options)
    assert results == [["3", "3"]] * 2


@pytest.mark.slow
def test_episodes_with_tools_are_trls_and_keep_the_thoughts_that_were_sampled(
    tmp_path, monkeypatch
):
    tokenizer = tokenizer_of("qwen3")
    encode = partial(tokenizer.encode, add_special_tokens=False)

    def calling(*arguments):
        calls = [
            f'<tool_call>\n{{"name": "add", "arguments": {each}}}\n</tool_call>'
            for each in arguments
        ]
        return "<think>\nHm.\n</think>\n\n" + "\n".join(calls) + "<|im_end|>"

    scripts = [
        [calling('{"a":1,"b":2}'), calling('{"a": 3, "b": 4}', '{"a": 5}'), "It is 7.<|im_end|>"],
        [calling('{"a": 2, "b": 2}'), "<think>\nSo.\n</think>\n\nIt is 4.<|im_end|>"],
        ["I won't.<|im_end|>"],
    ]
    forcing(monkeypatch, lambda place: encode(scripts[place % 3][place // 3]))
    seen = []

    def length(completions, **_):
        seen.append(sorted(completions, key=len))
        return [float(len(messages)) for messages in completions]

    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 2048}
    reference = build(**sizes)
    options = {"rewards": [length], "tools": [add], "num_generations": 3, "steps": 1}
    trained, records, turns = our_run(
        jm.load(reference), tokenizer, CHATS[:1], monkeypatch, **options
    )
    assert records[0]["tool_failures"] == pytest.approx(1 / 3)
    logs = trls_run(reference, tokenizer, CHATS[:1], turns, tmp_path, **options)
    assert_same_run(records, logs, trained, reference)

    def results(episodes):
        return [[message for message in each if message["role"] == "tool"] for each in episodes]

    assert results(seen[0]) == results(seen[1])
