"""The checks beside the layers' errors: replicas, collectives and greedy text."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import jax
import numpy as np

from jaxmodels.analysis.analyze import analyze
from jaxmodels.analysis.verifying.result import Check
from jaxmodels.display import byte_size
from jaxmodels.engine.generator import Generator
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tokens import sequence_multiple


def check_replicas(model: Model, stages: dict[str, jax.Array]) -> Check:
    """Every copy of the batch has the same row, so only the other axes tell shards apart."""
    for name, array in stages.items():
        sums = [
            (crc32(str(shard.index[1:]).encode()), crc32(np.asarray(shard.data).tobytes()))
            for shard in array.addressable_shards
        ]
        if spans_hosts(model.mesh):
            sums = [tuple(each) for host in from_every_host(sums) for each in host]
        if len(set(sums)) > len(dict(sums)):
            return Check(False, f"the devices' copies differ, first after {name}")
    count = len(sums)
    return Check(True, f"bit-identical on {count} devices" if count > 1 else "there is one device")


def check_collectives(model: Any, batch: np.ndarray) -> Check:
    config = model.config
    report = analyze(lambda model, ids: model(ids).last_hidden_state, model, batch)
    layout, blocks = model.layout, config.num_hidden_layers
    if (stages := layout.shards("stage")) > 1:  # its one microbatch has a tick for each stage
        blocks = stages * max(
            stack.blocks_per_device for stack in find_nodes(model, BlockStack).values()
        )
    is_split = model.mesh is not None and model.mesh.size > len(batch) * stages * layout.shards(
        "sequence"
    )
    length = batch.shape[1] + -batch.shape[1] % sequence_multiple(layout)
    sums = (1 + blocks * config.sums_in_a_block) * is_split
    allowed = sums * length * config.hidden_size * 4  # a CPU sends float32 for any dtype
    scalar_sums = blocks * config.scalar_sums_in_a_block * is_split
    sums, allowed = sums + scalar_sums, allowed + scalar_sums * length * 4
    found = [each for each in report.collectives if not _is_expected(each, layout)]
    count = sum(each.count or 1 for each in found)
    sent = sum((each.count or 1) * each.bytes for each in found)
    if others := {each.kind for each in found} - {"all-reduce"}:
        return Check(False, f"{' and '.join(sorted(others))}, where only all-reduces are needed")
    detail = (
        f"{count} all-reduces of {byte_size(sent)}; the budget is {sums} of {byte_size(allowed)}"
    )
    return Check(count <= sums and sent <= allowed, detail)


def _is_expected(collective: Any, layout: Layout) -> bool:
    """Whether it is what an axis other than `tp` is meant to send. Those have no budget."""
    axes = {*collective.axes}
    if collective.kind == "all-reduce":  # the last stage's output goes to all
        return axes <= {*layout.mesh_axes("stage")}
    return axes <= {*layout.fsdp_axes, *layout.mesh_axes(("expert", "residual", "stage"))}


def check_greedy(
    model: CausalLM, run_reference: Callable, ids: list[int], count: int, noise: float
) -> Check:
    """The reference reads our text, and at each token says which it would have chosen."""
    plain = {"temperature": 0, "repetition_penalty": 1, "eos_token_id": [], "stop_strings": []}
    try:
        (result,) = Generator(model).generate([ids], max_new_tokens=count, **plain)
    except JaxModelsError as error:
        return Check(False, str(error))
    logits = run_reference(ids + result.token_ids[:-1])["logits"][-count:]
    behind = logits.max(axis=1) - logits[np.arange(count), result.token_ids]
    if (behind > 2 * noise).any():
        return Check(False, f"token {np.argmax(behind > 2 * noise) + 1} of {count} differs")
    if ties := np.count_nonzero(behind):
        return Check(True, f"{count - ties} of {count} tokens agree, and rounding decides the rest")
    return Check(True, f"all {count} tokens agree")
