"""Folders as peft and training wrappers leave them, against what those libraries make of them."""

import jax
import optax
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.checkpoints.folder import Folder
from jaxmodels.checkpoints.peft import Adapter
from jaxmodels.sharding.tensors import fill, to_tensors
from tests.checkpoints.test_peft import IDS, with_peft
from tests.common import assert_close, edit_json, mesh
from tests.magma_reference import build_gptj
from tests.marks import exhaustive, slow
from tests.references import build, build_bert, run, tiny

BOTH = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def trained(base, folder, resize=None, **options):
    """peft's model on the saved `base`, with all that it trains moved, and saved to `theirs`."""
    base.save_pretrained(folder / "base")
    original = type(base).from_pretrained(folder / "base")
    if resize:
        original.resize_token_embeddings(resize, mean_resizing=False)
    model = with_peft(original, **{"task_type": "CAUSAL_LM"} | options)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder / "theirs")
    return model


def opened_by_peft(folder, adapter, size):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    base.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder / adapter)


PATTERNS = {
    "rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.down_proj": 2},
    "alpha_pattern": {r"0\.self_attn\.q_proj": 20},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("sizes", "options", "how"),
    [
        slow(TIED, {"modules_to_save": BOTH}, {"mesh": (3,)}),
        exhaustive({}, {"modules_to_save": BOTH, "resize": 104}, {"mesh": (2, 1, 2)}),
        exhaustive(TIED, {"modules_to_save": ["embed_tokens"]}, {}),
        exhaustive(TIED, {"modules_to_save": ["lm_head"]}, {}),
        slow(TIED, {"resize": 110}, {}),
        exhaustive(TIED, {"modules_to_save": BOTH, "ensure_weight_tying": True}, {}),
        slow(
            {},
            PATTERNS | {"use_rslora": True, "modules_to_save": ["input_layernorm", "k_proj"]},
            {"scan_layers": True},
        ),
        slow({"attention_bias": True}, {"use_dora": True}, {"mesh": (2,)}),
        exhaustive({}, PATTERNS | {"use_dora": True}, {"mesh": (1, 1, 5), "scan_layers": True}),
        exhaustive({}, PATTERNS | {"use_dora": True}, {"mesh": (8,)}),
    ],
)
def test_an_adapter_gives_pefts_logits_merges_and_goes_back(tmp_path, sizes, options, how):
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    reference = trained(build(**sizes), tmp_path, target_modules=targets, **options)
    expected, how = run(reference, IDS).logits, how | {"mesh": mesh(*how.get("mesh", ()))}
    model = jm.load(tmp_path / "theirs", **how)
    assert_close(model(IDS).logits, expected)
    abstract = jm.load(tmp_path / "theirs", abstract=True, **how)
    assert jax.tree.structure(abstract) == jax.tree.structure(model)

    plain = jm.load(tmp_path / "base")
    adapter = Adapter.open(Folder.find(tmp_path / "theirs"))
    on_the_host = fill(
        *adapter.merged(jm.load(tmp_path / "base", abstract=True), to_tensors(plain))
    )
    assert_close(on_the_host(IDS).logits, expected)

    jm.save_lora(jm.reshard(model, None), tmp_path / "ours", base_model=tmp_path / "base")
    again = opened_by_peft(tmp_path, "ours", expected.shape[-1])
    assert_close(run(again, IDS).logits, expected)
    jm.save(jm.merge_lora(jm.load(tmp_path / "ours", **how)), tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(run(merged, IDS).logits, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_step_on_dora_and_on_saved_modules_is_pefts(tmp_path):
    """GPT-J's sublayers share one all-reduce, so its rows are rescaled before their sum."""
    options = {"target_modules": ["k_proj", "out_proj", "fc_out"], "modules_to_save": ["lm_head"]}
    reference = trained(build_gptj(), tmp_path, use_dora=True, **options)
    (loss := reference(torch.tensor(IDS), labels=torch.tensor(IDS)).loss).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    reference.save_pretrained(tmp_path / "stepped")

    state = jm.TrainState.create(jm.load(tmp_path / "theirs", mesh=mesh(3)), optax.sgd(1.0))
    state, metrics = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
    assert_close(metrics["loss"], loss)
    jm.save_lora(state.model, tmp_path / "ours")
    ours, theirs = (
        load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "stepped")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_needs_what_it_lacks_is_refused(tmp_path):
    trained(build(), tmp_path, resize=104, target_modules=["q_proj"], modules_to_save=["k_proj"])
    with pytest.raises(jm.JaxModelsError, match=r"replaces .*qkv_proj.weight, which is quantized"):
        jm.load(tmp_path / "theirs", quantize="int8", abstract=True)
    with pytest.raises(jm.JaxModelsError, match="Leave out serialize"):
        jm.load(tmp_path / "theirs", serialize=2, abstract=True)
    tensors = load_file(file := tmp_path / "theirs" / "adapter_model.safetensors")
    save_file({name: x for name, x in tensors.items() if "lm_head" not in name}, file)
    with pytest.raises(
        jm.JaxModelsError, match=r"changes the vocabulary, but lacks lm_head\.weight"
    ):
        jm.load(tmp_path / "theirs")


def test_an_adapter_beside_a_whole_model_is_applied_to_it(tmp_path):
    trained(build(), tmp_path, target_modules=["q_proj"]).save_pretrained(tmp_path / "base")
    edit_json(tmp_path / "base" / "adapter_config.json", base_model_name_or_path="/elsewhere")
    expected = run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), IDS).logits
    assert (expected - run(tiny(), IDS).logits).abs().max() > 0.01
    assert_close(jm.load(tmp_path / "base")(IDS).logits, expected)
    assert_close(jm.load(tmp_path / "theirs")(IDS).logits, expected)  # it replaces the other

    with_peft(build(), target_modules=["v_proj"]).save_pretrained(tmp_path / "base")
    with pytest.raises(jm.JaxModelsError, match="holds another adapter"):
        jm.load(tmp_path / "theirs")


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.module.", "model."])
@pytest.mark.parametrize("make", [build, build_bert])
def test_a_training_wrappers_prefix_is_left_out(tmp_path, make, wrapper):
    reference = make()
    reference.config.architectures = [type(reference).__name__]
    reference.config.save_pretrained(tmp_path)
    weights = reference.state_dict()
    torch.save({wrapper + name: x for name, x in weights.items()}, tmp_path / "pytorch_model.bin")
    loaded = jm.load(tmp_path).state_dict()
    torch.testing.assert_close(jax.tree.map(torch.tensor, loaded), dict(weights), rtol=0, atol=0)
