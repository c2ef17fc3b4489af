"""Which parts of a model to try, and remembering what the trials found.

Each type of block that has a user's code in it is tried once, and so is the model around the
blocks. A part's weights are made up, so an abstract or a quantized model gets the same answer.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmodels.layers.dropout import Keyed
from jaxmodels.layers.rotary import Rotary
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.user_code import has_users_code
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.user_code.trial import AbstractModule, Setting, Trial, layer_input_shape
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import copied, find_nodes, map_nodes

_is_probing = ContextVar("is_probing", default=False)  # so that a trial's own call isn't probed


class Finding(NamedTuple):
    """What one block, or the model around the blocks, does against the contract."""

    class_name: str
    mixes_tokens: bool = False  # other than through attention and declared state
    looks_ahead: bool = False  # it even mixes in later tokens, or other rows
    loses_state: bool = False  # in two calls with a cache, it computes something else than in one
    reads_padding: bool = False  # its result depends on how far a split axis is padded
    failure: str | None = None  # why it couldn't be tried, if so


def findings_of(model: Model, rotaries: tuple[Rotary, ...]) -> tuple[Finding, ...]:
    """For a model without a head. There are none for the built-in families."""
    if _is_probing.get() or not has_users_code(model) or not _can_run(model.layout):
        return ()
    config = model.config
    setting = Setting(
        layout=model.layout,
        rotaries=rotaries,
        width=config.hidden_size,
        vocab_size=config.vocab_size,
        max_length=config.max_sequence_length,
        is_causal=config.is_causal,
    )
    return _findings(AbstractModule.of(model), setting)


def _can_run(layout: Layout) -> bool:
    """A model on absent devices is only planned or compiled, and so gives no wrong result."""
    mesh = layout.mesh
    if mesh is None:
        return True
    if not isinstance(mesh, Mesh):
        return False
    return layout.device_type.platform == "cpu" or mesh.devices.flat[0] in jax.devices()


@lru_cache(maxsize=64)
def _findings(model: AbstractModule, setting: Setting) -> tuple[Finding, ...]:
    def probe_all() -> tuple[Finding, ...]:
        _is_probing.set(True)
        layout = setting.layout
        without_blocks, *blocks = _parts(model.module(), layout)
        parts = [part for part in (without_blocks, *blocks) if has_users_code(part)]
        shape = layer_input_shape(_in_plain_form(without_blocks), layout)
        complete = setting._replace(layer_input_shape=shape)
        return tuple(_probe(AbstractModule.of(_in_plain_form(part)), complete) for part in parts)

    # Another thread is outside any trace and mesh that the caller is in, so it gets real values.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe_all).result()


def _parts(model: nnx.Module, layout: Layout) -> Iterator[nnx.Module]:
    without_blocks = map_nodes(lambda _, stack: BlockList([], layout), model, BlockStack)
    without_blocks.dtype = np.dtype("float32")  # type: ignore[attr-defined]
    yield without_blocks
    for stack in find_nodes(model, BlockStack).values():
        yield from stack.single_blocks


def _in_plain_form(part: nnx.Module) -> nnx.Module:
    """With no dropout or quantization, so that all the forms of a block share one probe."""

    def without_key(_: str, module: Keyed) -> Keyed:
        module = copied(module)
        module.key = nnx.data(None)
        module.rows = nnx.data(None)
        return module

    def without_value(_: str, variable: nnx.Variable) -> nnx.Variable:
        if not hasattr(variable, "declaration"):
            return variable
        return variable.declaration.holding(type(variable), None)

    return map_nodes(without_value, map_nodes(without_key, part, Keyed), nnx.Variable)


@lru_cache(maxsize=256)
def _probe(part: AbstractModule, setting: Setting) -> Finding:
    finding = Finding(type(part.module()).__name__)
    try:
        trial = Trial(part, setting)
        looks_ahead = trial.looks_ahead()
        mixes_tokens = looks_ahead or trial.mixes_tokens()
        finding = finding._replace(mixes_tokens=mixes_tokens, looks_ahead=looks_ahead)
        if not mixes_tokens:
            faults = trial.state_faults()
            finding = finding._replace(
                mixes_tokens=faults.crosses_documents, loses_state=faults.loses_state
            )
        return finding._replace(reads_padding=trial.reads_padding())
    except jax.errors.JaxRuntimeError:  # such as a lack of memory, which says nothing of the part
        raise
    except Exception as error:  # if that is the user's mistake, a real call will say more
        return finding._replace(failure=str(error).partition("\n")[0])
