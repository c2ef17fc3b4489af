import pytest

import jaxmodels as jm
from jaxmodels.analysis.sharding_picture import shards_of
from tests.common import mesh
from tests.references import tiny


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_shards_show_who_holds_what_and_how_much_is_padding(quantize):
    attention = jm.load(tiny(), mesh=mesh(8), quantize=quantize).model.layers[0].self_attn
    kv, q = (shards_of(p.weight, p.layout) for p in (attention.kv_proj, attention.q_proj))
    # 3 KV heads on pairs of devices; each pair splits a group of 3 query heads, padded to 4.
    assert kv == [([0, 1], 1), ([2, 3], 1), ([4, 5], 1), ([6, 7], 0)]
    assert [shard.real for shard in q] == [1, 0.5] * 3 + [0, 0]


def test_the_picture_has_a_bar_for_each_kind_of_weight():
    for devices in (None, mesh(2, 2)):
        (axes,) = jm.plot_sharding(jm.load(tiny(), mesh=devices)).axes
        labels = [label.get_text() for label in axes.get_yticklabels()]
        assert len(labels) == 9
        assert "model.layers.*.mlp.down_proj.weight\nembed 72, mlp 50" in labels
