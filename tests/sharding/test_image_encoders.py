"""The image models' gradients on meshes that split their tokens."""

import jax
import numpy as np
import optax
import pytest

import jaxmodels as jm
from tests import magma_reference, smolvlm_reference
from tests.common import assert_close
from tests.marks import exhaustive
from tests.models.test_smolvlm import BATCH, arrays


def smolvlm_and_a_batch(tmp_path):
    batch = arrays(BATCH)
    batch["labels"] = np.where(batch["attention_mask"], batch["input_ids"], -100)
    return jm.load(smolvlm_reference.reference()), batch


def magma_and_a_batch(tmp_path):
    magma, mark = magma_reference, magma_reference.VOCAB - 1
    files = magma.Magma(magma.ADAPTERS["version 1"], True).save(tmp_path)
    ids = np.array([[7, *[mark] * magma.IMAGE_TOKENS, 8, 9, 10]] * 2)
    pixels = np.stack([magma.clip_pixels(magma.photo(seed=seed)) for seed in (0, 1)])
    batch = {"input_ids": ids, "labels": np.where(ids == mark, -100, ids), "pixel_values": pixels}
    return jm.load_magma(*files, lm_config=magma.GPTJ_SIZES), batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "residual"),
    [
        (smolvlm_and_a_batch, {"cp": 2, "tp": 2}, None),
        (magma_and_a_batch, {"cp": 2, "tp": 2}, "tp"),
        exhaustive(magma_and_a_batch, {"cp": 2, "tp": 2, "pp": 2}, "tp"),
        exhaustive(smolvlm_and_a_batch, {"cp": 2, "tp": 2, "pp": 2}, "tp"),
        exhaustive(magma_and_a_batch, {"cp": 2, "tp": 2, "fsdp": 2}, None),
    ],
)
def test_an_image_encoder_gets_one_devices_gradients(family, sizes, residual, tmp_path):
    """Its convolutions come before tokens that are split."""

    def trained(model):
        state, _ = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)
        return state.model.state_dict()

    alone, batch = family(tmp_path)
    model = jm.reshard(alone, jm.make_mesh(**sizes), rules=jm.Rules(residual=residual))
    jax.tree.map(assert_close, trained(model), trained(alone))
