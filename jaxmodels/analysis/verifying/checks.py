"""The checks beside the layers' errors: replicas, collectives and greedy text."""

from collections.abc import Callable, Mapping
from typing import Any, cast
from zlib import crc32

import jax
import numpy as np

from jaxmodels.analysis.analyze import analyze
from jaxmodels.analysis.collectives import Collective
from jaxmodels.analysis.verifying.reference import ReferenceOutput
from jaxmodels.analysis.verifying.result import Check
from jaxmodels.display import byte_size
from jaxmodels.engine.generator import Generator
from jaxmodels.engine.options import TOKEN_LISTS
from jaxmodels.engine.prompts import EncoderInput, Prompt
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import call_on_ids
from jaxmodels.sharding.all_reduces import AllReduce, needed_all_reduces
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.layout import Layout

_BYTES_SENT = 4  # for each value: a CPU sends float32 for any dtype


def check_replicas(model: Model, activations: Mapping[str, jax.Array]) -> Check:
    """Every data-parallel replica has the same row, so only the other axes tell shards apart."""
    for name, array in activations.items():
        checksums = [
            (crc32(str(shard.index[1:]).encode()), crc32(np.asarray(shard.data).tobytes()))
            for shard in array.addressable_shards
        ]
        if spans_hosts(model.mesh):
            checksums = [(at, of) for host in from_every_host(checksums) for at, of in host]
        places = {place for place, _ in checksums}
        if len(set(checksums)) > len(places):
            return Check(False, f"the devices' replicas differ, first after {name}")
    devices = len(checksums)
    if devices == 1:
        return Check(True, "there is one device")
    return Check(True, f"bit-identical on {devices} devices")


def check_collectives(model: Model, batch: np.ndarray) -> Check:
    """The compiled program may send only the all-reduces that the model's trace needs."""
    report = analyze(_last_hidden_state, model, batch)
    collectives = [c for c in report.collectives if not _belongs_to_another_axis(c, model.layout)]
    others = sorted({collective.kind for collective in collectives} - {"all-reduce"})
    if others:
        return Check(False, f"{' and '.join(others)}, where only all-reduces are needed")
    count = sum(collective.count or 1 for collective in collectives)
    sent = sum((collective.count or 1) * collective.bytes for collective in collectives)

    budget = _budget(model, batch)
    allowed_count = sum(all_reduce.count for all_reduce in budget)
    allowed_bytes = _BYTES_SENT * sum(all_reduce.count * all_reduce.size for all_reduce in budget)
    return Check(
        count <= allowed_count and sent <= allowed_bytes,
        f"{count} all-reduces of {byte_size(sent)}; "
        f"the budget is {allowed_count} of {byte_size(allowed_bytes)}",
    )


def _last_hidden_state(model: Model, ids: jax.Array) -> jax.Array:
    return call_on_ids(model, ids).last_hidden_state


def _budget(model: Model, batch: np.ndarray) -> list[AllReduce]:
    layout = model.layout
    if layout.mesh is None:
        return []
    tp_axes = set(layout.mesh.axis_names) - set(layout.mesh_axes(("batch", "stage", "sequence")))
    return needed_all_reduces(_last_hidden_state, (model, batch), layout.mesh, tp_axes)


def _belongs_to_another_axis(collective: Collective, layout: Layout) -> bool:
    """Whether it is what an axis other than `tp` is meant to send. Those have no budget."""
    expected = layout.fsdp_axes + layout.mesh_axes(("expert", "sequence", "stage"))
    if collective.kind != "all-reduce":  # sequence parallelism's, which are over `tp` itself
        expected += layout.mesh_axes("residual")
    return set(collective.axes) <= set(expected)


def check_greedy(
    model: CausalLM,
    run_reference: Callable[[list[int]], ReferenceOutput],
    ids: list[int],
    count: int,
    *,
    logit_error: float | None,
    tolerance: float,
    source: EncoderInput | None = None,
) -> Check:
    """The engine continues `ids`. The reference reads the result, and says what it would choose.

    `logit_error` is the largest in a plain call, or None if that call was already wrong. With a
    `source`, the ids are an encoder-decoder's decoder's.
    """
    try:
        (result,) = Generator(model).generate(
            [ids if source is None else cast(Prompt, source)],
            decoder_input_ids=None if source is None else ids,
            max_new_tokens=count,
            logprobs=True,
            temperature=0,
            repetition_penalty=1,
            eos_token_id=[],
            stop_strings=[],
            num_beams=1,
            min_length=0,
            no_repeat_ngram_size=0,
            **{name: cast(Any, []) for name in TOKEN_LISTS},
        )
    except JaxModelsError as error:
        return Check(False, str(error))
    logits = run_reference(ids + result.token_ids[:-1]).heads["logits"][-count:]
    chosen = np.arange(count), np.array(result.token_ids)

    behind_the_best = logits.max(axis=1) - logits[chosen]
    is_wrong = behind_the_best > 2 * (logit_error or 0)
    if is_wrong.any():
        return Check(False, f"token {np.argmax(is_wrong) + 1} of {count} differs")
    # A stale cache or recurrent state often leaves the best token as it is, but not its score.
    if logit_error is not None:
        logprobs = logits[chosen] - np.logaddexp.reduce(logits, axis=1, dtype=np.float64)
        errors = np.abs(np.array(result.logprobs) - logprobs)
        if not errors.max() <= 2 * max(logit_error, tolerance * np.abs(logits).max()):
            place = f"token {np.argmax(errors) + 1} of {count}"
            return Check(False, f"the log-probability of {place} is off by {errors.max():.1e}")
    ties = np.count_nonzero(behind_the_best)
    if ties:
        return Check(True, f"{count - ties} of {count} tokens agree, and rounding decides the rest")
    return Check(True, f"all {count} tokens agree")
