"""Running a user's modules on made-up weights, to see whether they keep the contract of a block.

Caches, padding and packing rely on attention being all that mixes tokens, and uneven meshes on
nothing depending on how far an axis is padded. Neither can be read off a class. So each type of
block that has a user's code in it is tried once, and so is the decoder around the blocks.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from jaxmodels.layers.dropout import Keyed
from jaxmodels.layers.rotary import Rotary
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.overrides import is_ours
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import (
    Declaration,
    copied,
    find_nodes,
    map_nodes,
    with_zero_padding,
)
from jaxmodels.sharding.tokens import sequence_multiple

_LENGTH = 64  # tokens in a row
_SAME = 1e-5  # the relative difference between two runs of the same arithmetic
_CLOSE = 1e-2  # and between two that add up in another order, perhaps in 16 bits
_PADDED_BY_US = ("vocab", "expert")  # axes that only our own layers see
_is_probing = ContextVar("is_probing", default=False)


class Finding(NamedTuple):
    """What one block, or the decoder around the blocks, does against the contract."""

    class_name: str
    mixes_tokens: bool = False  # other than through the attention that its context describes
    looks_ahead: bool = False  # it even mixes in later tokens, or other rows
    reads_padding: bool = False  # its result depends on how far a split axis is padded


class _Outline(NamedTuple):
    """A module without its arrays, in a form that can be a cache's key."""

    structure: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "_Outline":
        leaves, structure = jax.tree.flatten(module)
        shapes = (jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
        return cls(structure, tuple(shapes))

    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


class _Setting(NamedTuple):
    """What a part needs from its decoder in order to run."""

    layout: Layout
    rotaries: tuple[Rotary, ...]
    width: int
    vocab_size: int
    max_length: int


def findings_of(decoder: Model, rotaries: tuple[Rotary, ...]) -> tuple[Finding, ...]:
    """There are none for the built-in families, which are never run."""
    if _is_probing.get() or not _has_users_code(decoder) or not _can_run(decoder.layout):
        return ()
    config = decoder.config
    sizes = config.hidden_size, config.vocab_size, config.max_sequence_length
    return _findings(_Outline.of(decoder), _Setting(decoder.layout, rotaries, *sizes))


def _has_users_code(value: Any) -> bool:
    if isinstance(value, nnx.Module):
        is_known = is_ours(type(value)) or type(value) in (nnx.List, nnx.Dict)
        return not is_known or any(map(_has_users_code, vars(value).values()))
    if type(value) in (list, tuple, dict):
        return any(map(_has_users_code, value.values() if isinstance(value, dict) else value))
    return inspect.isfunction(value) and not is_ours(value)


def _can_run(layout: Layout) -> bool:
    """A model on absent devices is only planned or compiled, and so gives no wrong result."""
    mesh = layout.mesh
    if mesh is None:
        return True
    if not isinstance(mesh, Mesh):
        return False
    return layout.device_type.platform == "cpu" or mesh.devices.flat[0] in jax.devices()


@lru_cache(maxsize=64)
def _findings(decoder: _Outline, setting: _Setting) -> tuple[Finding, ...]:
    def probe_all() -> tuple[Finding, ...]:
        _is_probing.set(True)
        parts = (part for part in _parts(decoder.module()) if _has_users_code(part))
        return tuple(_probe(_Outline.of(_in_plain_form(part)), setting) for part in parts)

    # Another thread is outside any trace and mesh that the caller is in, so it gets real values.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe_all).result()


def _parts(decoder: Any) -> Iterator[nnx.Module]:
    without_blocks = copied(decoder)
    without_blocks.layers = BlockList([], decoder.layout)
    without_blocks.dtype = np.dtype("float32")
    yield without_blocks
    if isinstance(stack := getattr(decoder, "layers", None), BlockStack):
        yield from stack.single_blocks()


def _in_plain_form(part: nnx.Module) -> nnx.Module:
    """With no dropout or quantization, so that all the forms of a block share one probe."""

    def without_key(_: str, node: Any) -> Any:
        node = copied(node)
        node.key, node.rows = nnx.data(None), nnx.data(None)
        return node

    def without_value(_: str, variable: nnx.Variable) -> nnx.Variable:
        if not hasattr(variable, "declaration"):
            return variable
        return variable.declaration.holding(type(variable), None)

    return map_nodes(without_value, map_nodes(without_key, part, Keyed), nnx.Variable)


@lru_cache(maxsize=256)
def _probe(part: _Outline, setting: _Setting) -> Finding:
    finding = Finding(type(part.module()).__name__)
    try:
        trial = _Trial(part, setting)
        looks_ahead = trial.looks_ahead()
        mixes_tokens = looks_ahead or trial.mixes_tokens()
        finding = finding._replace(mixes_tokens=mixes_tokens, looks_ahead=looks_ahead)
        return finding._replace(reads_padding=trial.reads_padding())
    except jax.errors.JaxRuntimeError:  # such as a lack of memory, which says nothing of the part
        raise
    except Exception:  # it doesn't take a block's arguments, and a real call will say why
        return finding


class _Trial:
    """One part's result on rows of two texts shuffled together, which a mask keeps apart."""

    def __init__(self, part: _Outline, setting: _Setting) -> None:
        self.part, self.setting = part, setting
        rng = np.random.default_rng(0)
        rows = setting.layout.padded(Axis("batch", 2))
        length = _LENGTH + -_LENGTH % sequence_multiple(setting.layout)
        samples: np.ndarray
        if isinstance(part.module(), Model):
            samples = rng.integers(setting.vocab_size, size=(2, rows, length), dtype=np.int32)
        else:
            samples = rng.standard_normal((2, rows, length, setting.width), np.float32)
        self.tokens, self.other_tokens = samples
        self.is_first_text = rng.random(length) < 0.5
        in_one_text = self.is_first_text[:, None] == self.is_first_text
        self.mask = (np.tri(length, dtype=bool) & in_one_text)[None, None]
        self.positions = np.arange(length, dtype=np.int32)[None] % setting.max_length
        self.run = _compiled(part, setting, extra_padding=False)
        self.result = self.run(self.tokens, self.mask, self.positions)

    def looks_ahead(self) -> bool:
        return self._depends_on_more_than(np.arange(len(self.is_first_text)) < _LENGTH // 2 - 1)

    def mixes_tokens(self) -> bool:
        if self._depends_on_more_than(self.is_first_text):
            return True
        # Nor may a token's index in the array count: with a cache, each new token is the first.
        shift = partial(np.roll, shift=3, axis=1)
        moved = self.run(shift(self.tokens), np.roll(self.mask, 3, (2, 3)), shift(self.positions))
        return _differ(shift(self.result), moved, _CLOSE)

    def reads_padding(self) -> bool:
        variables = find_nodes(self.part.module(), nnx.Variable).values()
        weights = (variable for variable in variables if hasattr(variable, "declaration"))
        axes = (axis for weight in weights for axis in weight.declaration.axes)
        if not any(_is_padded(axis, self.setting.layout) for axis in axes):
            return False
        run_wider = _compiled(self.part, self.setting, extra_padding=True)
        return _differ(self.result, run_wider(self.tokens, self.mask, self.positions), _CLOSE)

    def _depends_on_more_than(self, places: np.ndarray) -> bool:
        """Whether the result at these places of the first row changes with any other token."""
        tokens = self.other_tokens.copy()
        tokens[0, places] = self.tokens[0, places]
        changed = self.run(tokens, self.mask, self.positions)
        return _differ(self.result[0, places], changed[0, places], _SAME)


def _compiled(
    part: _Outline, setting: _Setting, *, extra_padding: bool
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """From tokens, a mask and positions to the part's result.

    The weights are made within the program, so they take memory only while it runs.
    """

    @jax.jit
    def run(
        noise: jax.Array, tokens: jax.Array, mask: jax.Array, positions: jax.Array
    ) -> jax.Array:
        def with_weights(_: str, variable: nnx.Variable) -> nnx.Variable:
            if not hasattr(variable, "declaration"):
                return variable
            weights = _weights(noise, variable.declaration, setting.layout, extra_padding)
            return variable.declaration.holding(type(variable), weights)

        module = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), part.module())
        module = map_nodes(with_weights, module, nnx.Variable)
        if isinstance(module, Model):
            decoder: Any = module
            return decoder(tokens, mask, positions).last_hidden_state
        context = Inputs(tokens, mask, positions, None).causal_context(setting.rotaries)
        # With each token a document of its own, a declared recurrence mixes nothing.
        documents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape[:2])
        context = context._replace(tokens=context.tokens._replace(documents=documents))
        return module(tokens, context, None)[0]

    noise = np.random.default_rng(0).uniform(-1, 1, 1009).astype(np.float32)
    return lambda *inputs: np.asarray(to_host(run(noise, *inputs)), np.float32)


def _weights(
    noise: jax.Array, declaration: Declaration, layout: Layout, extra_padding: bool
) -> jax.Array:
    """Each depends on its indices alone, and so is the same under any padding."""
    axes = declaration.axes
    shape = [
        layout.padded(axis) * (2 if extra_padding and _is_padded(axis, layout) else 1)
        for axis in axes
    ]
    indices = enumerate(jnp.indices(shape, sparse=True))
    values = noise[sum(index * (37 * dim + 11) for dim, index in indices) % len(noise)]
    if len(declaration.groups) > 1:
        values *= 2 / math.sqrt(math.prod(axis.size for axis in declaration.groups[-1]))
    else:  # a scale, a bias or a variance
        values = 0.5 + values / 4
    return layout.store(with_zero_padding(values, declaration, layout), axes)


def _is_padded(axis: Axis, layout: Layout) -> bool:
    return axis.name not in _PADDED_BY_US and axis.size % layout.shards(axis.name) != 0


def _differ(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return bool(np.linalg.norm(first - second) > tolerance * np.linalg.norm(first))
