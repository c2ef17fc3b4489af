"""Forms that accelerators' compilers write and the CPU's doesn't, spelt out by hand."""

import pytest

from jaxmodels.analysis.collectives import find_collectives
from jaxmodels.analysis.hlo import Instruction

pytestmark = pytest.mark.wheel

ASYNCHRONOUS = """HloModule m

%wrapped (a: f32[8]) -> f32[2] {
  %a = f32[8]{0} parameter(0)
  ROOT %rs = f32[2]{0} reduce-scatter(%a), replica_groups=[2,4]<=[8], to_apply=%add
}

ENTRY %main (w: bf16[2,8], x: f32[8]) -> f32[2] {
  %w = bf16[2,8]{1,0:T(8,128)(2,1)} parameter(0), metadata={op_name="w"}
  %x = f32[8]{0} parameter(1), metadata={op_name="x"}
  %g = (bf16[2,8]{1,0:T(8,128)}, bf16[8,8]{1,0}) all-gather-start(%w), replica_groups=[2,4]<=[8]
  %r = (f32[8]{0}, /*index=1*/f32[8]{0}) all-reduce-start(%x, %x), replica_groups={}
  %p = (f32[8], f32[8], u32[], u32[]) collective-permute-start(%x), source_target_pairs={{0,4}}
  %s = ((f32[8]{0}), f32[2]{0}) async-start(%x), calls=%wrapped
  %g.1 = bf16[8,8]{1,0} all-gather-done(%g)
  %r.1 = (f32[8]{0}, f32[8]{0}) all-reduce-done(%r)
  %p.1 = f32[8]{0} collective-permute-done(%p)
  ROOT %s.1 = f32[2]{0} async-done(%s), calls=%wrapped
}
"""


def test_an_asynchronous_pair_counts_once_at_the_size_of_its_result():
    found = find_collectives(ASYNCHRONOUS, [{"dp": 2, "tp": 4}], ["w"], declared=True)
    assert [(each.kind, each.axes, each.bytes, each.gathered_weights) for each in found] == [
        ("all-gather", ("tp",), 128, ("w",)),
        ("all-reduce", ("dp", "tp"), 64, ()),
        ("collective-permute", ("dp",), 32, ()),
        ("reduce-scatter", ("tp",), 8, ()),
    ]


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2] {'a'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", [[0, 1], [2, 3]]),
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
    ],
)
def test_every_spelling_of_device_groups_is_read(text, groups):
    assert Instruction("n", "f32[]", "all-reduce", "", f", replica_groups={text}").groups == groups
