import json
import os

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.processes import python
from tests.references import build, randomized, run, tiny

IDS = token_ids(2, 5)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def edit_weights(folder, drop=(), **changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor for name, tensor in load_file(path).items() if name not in drop}
    tensors = {name: tensor.clone() for name, tensor in (tensors | changes).items()}
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def assert_loads_as(folder, reference, **options):
    assert_close(jm.load(folder, **options)(IDS).logits, run(reference, IDS).logits)


def refusal(source, **options):
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.load(source, **options)
    return str(caught.value)


@pytest.fixture
def sharded(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="100KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    return tmp_path, index


def test_a_folder_loads_with_a_progress_bar_on_standard_error(folder):
    code = """
import contextlib, io, os, sys
os.environ.pop("HF_HUB_DISABLE_PROGRESS_BARS")
import jaxmodels as jm
class Terminal(io.StringIO):
    def isatty(self):
        return True
for progress in (True, False):
    with contextlib.redirect_stderr(Terminal()) as shown:
        jm.load(sys.argv[1], progress=progress)
    print("Loading weights: 100%" in shown.getvalue())
"""
    assert python(code, str(folder)).split() == ["True", "False"]


def test_equal_loads_share_compiled_code_and_each_keeps_its_generation_config(folder):
    traces = []
    returned = jax.jit(lambda model: traces.append(1) or model)
    first, second = jm.load(folder), jm.load(folder)
    returned(first), returned(second)
    assert len(traces) == 1
    second.generation_config = {"top_k": 3}
    assert returned(second).generation_config == {"top_k": 3}
    assert "top_k" not in returned(first).generation_config


def test_the_index_decides_between_stale_copies(sharded):
    folder, index = sharded
    other = next(file for file in sorted(set(index.values()))[::-1] if file != index[HEAD])
    tensors = {k: v.clone() for k, v in load_file(folder / other).items()}
    save_file(tensors | {HEAD: torch.zeros(101, 72)}, folder / other)
    (folder / "model-00009-of-00009.safetensors").write_text("stale")
    (folder / "pytorch_model.bin").write_text("not looked at")
    assert_loads_as(folder, tiny(), mesh=mesh(4, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_files_load_with_their_strides_and_shared_storage(folder, dtype):
    state = {name: weight.to(dtype) for name, weight in tiny().state_dict().items()}
    both = torch.cat([state[HEAD], state[TABLE]]).T.contiguous().T
    state[HEAD], state[TABLE] = both[:101], torch.nn.Parameter(both[101:])
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin")
    loaded = jm.load(folder, mesh=mesh(4), dtype="float32").state_dict()
    for name, weight in state.items():
        assert_close(loaded[name], weight, atol=0)


def test_sharded_torch_files_load(sharded):
    folder, index = sharded
    for file in set(index.values()):
        torch.save(load_file(folder / file), folder / f"{file}.bin")
    (folder / "model.safetensors.index.json").unlink()
    weight_map = {name: f"{file}.bin" for name, file in index.items()}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_loads_as(folder, tiny())


@pytest.mark.parametrize("case", ["absent", "equal", "different", "only the head"])
@pytest.mark.filterwarnings("ignore:.*both are kept")
def test_a_tied_head_does_what_it_does_in_transformers(folder, case):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    drop = {"absent": [HEAD], "only the head": [TABLE]}.get(case, [])
    edit_weights(folder, drop, **({HEAD: tiny().state_dict()[TABLE]} if case == "equal" else {}))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_loads_as(folder, reference)
    assert jm.load(folder).num_parameters() == reference.num_parameters()


def test_leftovers_pass_quietly_and_other_unused_tensors_are_reported(folder):
    edit_weights(folder, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    edit_weights(folder, **{"score.weight": torch.ones(2)})
    with pytest.warns(UserWarning, match=r"doesn't use: score.weight$"):
        assert_loads_as(folder, tiny())


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.act.scales",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.2.mlp.up_proj.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
        "logit_scale",
    ],
)
def test_an_unused_tensor_that_could_change_the_result_is_refused(folder, name):
    edit_weights(folder, **{name: torch.ones(2)})
    assert f"{name} isn't used" in refusal(folder)
    with pytest.warns(UserWarning, match="doesn't use"):
        jm.load(folder, check_config=False)


def test_without_a_prefix_only_what_is_named_like_a_head_may_be_unused(tmp_path):
    build(head=False).save_pretrained(tmp_path)
    edit_weights(tmp_path, **{"v_head.summary.weight": torch.ones(2)})
    with pytest.warns(UserWarning, match="doesn't use: v_head"):
        jm.load(tmp_path)
    edit_weights(tmp_path, **{"embed_norm.weight": torch.ones(2)})
    assert "embed_norm.weight isn't used" in refusal(tmp_path)


@pytest.mark.filterwarnings("error:.*doesn't use")
def test_an_unused_bias_of_zeros_passes_quietly(folder):
    edit_weights(folder, **{"model.layers.0.mlp.up_proj.bias": torch.zeros(2)})
    assert_loads_as(folder, tiny())


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
@pytest.mark.parametrize("n_inner", [24, None])
def test_stray_keys_that_transformers_passes_over_change_nothing(tmp_path, family, n_inner):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_inner": n_inner, "rotary_dim": 4}
    config = transformers.AutoConfig.for_model(family, vocab_size=256, **sizes)
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", intermediate_size=40, hidden_act="relu")
    assert_loads_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_the_model_prefix_is_optional(tmp_path):
    reference = tiny(tie_word_embeddings=True)
    reference.model.save_pretrained(tmp_path)
    assert type(jm.load(tmp_path)) is jm.LlamaModel
    edit_json(tmp_path / "config.json", architectures=["LlamaForCausalLM"])
    assert_loads_as(tmp_path, reference)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_may_have_a_byte_order_mark(folder, encoding):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_loads_as(folder, tiny())


@pytest.mark.filterwarnings("ignore:.*config asks for")
@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, "float16"),
        ({"torch_dtype": "float32"}, "float32"),
        ({"torch_dtype": "float32", "dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_the_automatic_dtype_is_the_configs_and_then_the_files(tmp_path, stated, expected):
    build().half().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=["dtype"], **stated)
    model = jm.load(tmp_path)
    assert {model.dtype.name} == {w.dtype.name for w in model.state_dict().values()} == {expected}


def test_weights_do_not_follow_a_live_model_that_changes_later():
    reference = build().bfloat16()
    model, expected = jm.load(reference), reference.lm_head.weight.detach().clone()
    reference.lm_head.weight.data.zero_()
    assert model.dtype == "bfloat16"
    assert_close(model.state_dict()[HEAD], expected, atol=0)


def test_weights_do_not_follow_a_file_that_changes_later(folder):
    model = jm.load(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert_close(model(IDS).logits, run(tiny(), IDS).logits)


def test_one_error_lists_every_problem(folder):
    norms = [f"model.layers.{i}.input_layernorm.weight" for i in range(2)]
    changes = {HEAD: torch.zeros(102, 72), "model.norm.weight": torch.ones(72, dtype=torch.int8)}
    edit_weights(
        folder, ["model.layers.1.mlp.up_proj.weight", *norms], extra=torch.ones(1), **changes
    )
    (folder / "generation_config.json").write_text("[]")
    assert refusal(folder).splitlines() == [
        f"{folder} can't be loaded:",
        "  generation_config.json must hold a JSON object, not a list",
        "  lm_head.weight has shape (102, 72), but vocab_size=101 implies (101, 72)",
        "  model.layers.{0-1}.input_layernorm.weight is missing",
        "  model.layers.1.mlp.up_proj.weight is missing",
        "  model.norm.weight is int8, but has no scales that the config describes",
        "  extra isn't used",
        "If you added tokens, set vocab_size to 102.",
    ]


def test_problems_in_the_config_and_in_every_shard_come_together(sharded):
    folder, index = sharded
    first, second, third, *_ = sorted(set(index.values()))
    (folder / first).unlink()
    (folder / second).write_text(LFS)
    (folder / third).write_bytes((folder / third).read_bytes()[:-10])
    edit_json(folder / "model.safetensors.index.json", weight_map=index | {"a": "../x", "b": "/x"})
    edit_json(
        folder / "config.json", hidden_act="mish", quantization_config={"quant_method": "hqq"}
    )
    message = refusal(folder)
    for cause in [
        f"{first} is missing",
        f"{second} is a Git LFS pointer",
        f"{third} is cut off",
        "../x, which is outside",
        "names /x, which is outside",
        "'mish'",
        "quant_method 'hqq'",
    ]:
        assert cause in message


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": None}, "there are no weights"),
        ({"model.safetensors": ""}, "cut off or damaged"),
        ({"model.safetensors": "GGUF and so on"}, "is a GGUF file"),
        ({"model.safetensors": None, "config.json": None, "q4.gguf": ""}, "are GGUF files"),
        ({"model.safetensors": None, "pytorch_model.bin": "PK"}, "cut off or damaged"),
        ({"model.safetensors": None, "model.safetensors.index.json": "{}"}, "needs a weight_map"),
        (
            {"model.safetensors": None, "config.json": None}
            | {"adapter_config.json": '{"base_model_name_or_path": "./base"}'},
            "PEFT adapter for ./base. There is no folder",
        ),
        ({"config.json": None}, "config.json is missing"),
        ({"config.json": '{"a": 1,}'}, "config.json isn't valid JSON"),
        ({"config.json": '{"model_type": "gpt3"}'}, "'gpt3' isn't supported; choose from"),
        (
            {"config.json": '{"model_type": "llama", "architectures": ["LlamaForTokens"]}'},
            "'LlamaForTokens' isn't supported",
        ),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(folder, files, message):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    assert message in refusal(folder)


def test_bad_arguments_are_refused(folder):
    assert "There is no folder ./nowhere" in refusal("./nowhere")
    assert "is a file" in refusal(folder / "model.safetensors")
    assert "only hub models have a revision" in refusal(folder, revision="v2")
    assert "did you mean 'bfloat16'" in refusal(folder, dtype="bfloat")
    assert "'int8' isn't supported" in refusal(folder, dtype=np.int8)
    assert "jm.make_mesh(tp=2)" in refusal(folder, mesh=2)
    assert "jm.reshard" in refusal(jm.load(folder))


def test_a_subclass_of_a_transformers_model_loads():
    reference = build()
    reference.__class__ = type("Mine", (transformers.LlamaForCausalLM,), {})
    assert_loads_as(reference, tiny())
