"""Running one part of a model on made-up weights and tokens, to see what its result depends on."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import PyTreeDef

from jaxmodels.kernels.attention import KeyValues, VisibleKeys
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.rotary import Rotary
from jaxmodels.layers.stack.base import StackOutput
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.state.cache import Cache, abstract_entries
from jaxmodels.layers.state.per_sequence import SequenceState
from jaxmodels.layers.state.per_token import SharedTokenState
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Declaration, find_nodes, map_nodes, with_zero_padding
from jaxmodels.sharding.tokens import sequence_multiple

_LENGTH = 64  # tokens in a row
_SAME = 1e-5  # the relative difference between two runs of the same arithmetic
_CLOSE = 1e-2  # and between two that add up in another order, perhaps in 16 bits
_PADDED_BY_US = ("vocab", "expert")  # axes that only our own layers see
_FIRST_CALL, _SECOND_CALL = 13, 9  # real tokens, in the calls that a text is cut into
_NOISE = np.random.default_rng(0).uniform(-1, 1, 1009).astype(np.float32)


class AbstractModule(NamedTuple):
    """A module without its arrays, in a form that can be a cache's key."""

    structure: PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, module: nnx.Module) -> "AbstractModule":
        leaves, structure = jax.tree.flatten(module)
        shapes = (jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        return cls(structure, tuple(shapes))

    def module(self) -> nnx.Module:
        return jax.tree.unflatten(self.structure, self.leaves)


class Setting(NamedTuple):
    """What a part needs from its model in order to run."""

    layout: Layout
    rotaries: tuple[Rotary, ...]
    width: int
    vocab_size: int
    max_length: int
    is_causal: bool
    layer_input_shape: tuple[int, ...] | None = None  # for one token, if the blocks get one


class StateFaults(NamedTuple):
    crosses_documents: bool = False  # a document of a packed row sees the one before it
    loses_state: bool = False  # a text that goes on from a cache gets another result


class Trial:
    """A part's result on rows of two texts that are shuffled together, and a mask keeps apart.

    The part is a block, which takes hidden states, or a model with no blocks, which takes ids.
    """

    def __init__(self, part: AbstractModule, setting: Setting) -> None:
        self.part = part
        self.setting = setting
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
        self.run = self._compiled(self._masked_call)
        # NaN would hide any difference. It may come from a weight that is positive in a real model.
        for self.noise in (_NOISE, np.abs(_NOISE)):
            self.result = self.run(self.tokens, self.mask, self.positions)
            if np.isfinite(self.result).all():
                return
        raise FloatingPointError("its result isn't finite")

    def looks_ahead(self) -> bool:
        is_early = np.arange(len(self.is_first_text)) < _LENGTH // 2 - 1
        return self._depends_on_more_than(is_early)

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
        run_wider = self._compiled(self._masked_call, extra_padding=True)
        return _differ(self.result, run_wider(self.tokens, self.mask, self.positions), _CLOSE)

    def state_faults(self) -> StateFaults:
        """For a block with per-sequence state, which a 4-D mask can't put to the test."""
        if not find_nodes(self.part.module(), SequenceState):
            return StateFaults()
        whole, packed, resumed = self._compiled(self._whole_packed_and_resumed)(self.tokens)
        return StateFaults(
            crosses_documents=_differ(whole[:, :_SECOND_CALL], packed[:, :_SECOND_CALL], _CLOSE),
            loses_state=_differ(whole[:, _FIRST_CALL:], resumed[:, _FIRST_CALL:], _CLOSE),
        )

    def _depends_on_more_than(self, places: np.ndarray) -> bool:
        """Whether the result at these places of the first row changes with any other token."""
        tokens = self.other_tokens.copy()
        tokens[0, places] = self.tokens[0, places]
        changed = self.run(tokens, self.mask, self.positions)
        return _differ(self.result[0, places], changed[0, places], _SAME)

    def _masked_call(
        self, part: nnx.Module, tokens: jax.Array, mask: jax.Array, positions: jax.Array
    ) -> jax.Array:
        if isinstance(part, Model):
            hidden = part(tokens, mask, position_ids=positions).last_hidden_state
            if (for_layers := _layer_inputs(part, tokens)) is None:
                return hidden
            return jnp.concatenate([hidden, for_layers.reshape(*tokens.shape, -1)], axis=-1)
        context = self._context(part, Inputs(tokens, mask, positions, cache=None))
        # With each token a document of its own, declared state has nothing to carry.
        documents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape[:2])
        context = context._replace(tokens=context.tokens._replace(documents=documents))
        return part(tokens, context.for_layer(jnp.int32(0)), None)[0]

    def _whole_packed_and_resumed(self, block: nnx.Module, x: jax.Array) -> jax.Array:
        """What a block adds to the first tokens of `x`, computed in three ways."""
        layout, (rows, length) = self.setting.layout, x.shape[:2]
        stack, count = BlockList([block], layout), _FIRST_CALL + _SECOND_CALL + 1

        def run(inputs: Inputs) -> StackOutput:
            states = None if inputs.cache is None else inputs.cache.layers
            return stack(inputs.tokens, self._context(block, inputs), states)

        whole = run(Inputs(x, None, None, None)).hidden_states[-1][:, :count]

        # As the second document of a packed row, whose first is the end of `x`.
        positions = np.concatenate([np.arange(_FIRST_CALL), np.arange(length - _FIRST_CALL)])
        two_documents = Inputs(jnp.roll(x, _FIRST_CALL, axis=1), None, jnp.array([positions]), None)
        packed = run(two_documents).hidden_states[-1][:, _FIRST_CALL : _FIRST_CALL + count]

        # Through a cache: two calls that end in padding, and then a single token.
        abstract = abstract_entries(layout, stack.state_specs, rows, length, x.dtype)
        empty = jax.tree.map(lambda entry: jnp.zeros(entry.shape, entry.dtype), abstract)
        cache = Cache(empty, jnp.zeros(rows, jnp.int32), None, length, stack.state_specs, layout)
        start, pieces = 0, []
        for real, width in [(_FIRST_CALL, length // 2), (_SECOND_CALL, length // 2), (1, 1)]:
            is_real = jnp.broadcast_to(jnp.arange(width) < real, (rows, width))
            output = run(Inputs(x[:, start : start + width], is_real, None, cache))
            cache = cache.replace(layers=output.states, lengths=cache.lengths + real)
            pieces.append(output.hidden_states[-1][:, :real])
            start += real
        return jnp.stack([whole, packed, jnp.hstack(pieces)]) - x[:, :count]

    def _context(self, block: nnx.Module, inputs: Inputs) -> Context:
        """With stand-ins for what the rest of the model would give this block."""
        context = inputs.causal_context(self.setting.rotaries)
        context = context._replace(is_causal=self.setting.is_causal)
        if (shape := self.setting.layer_input_shape) is not None:
            x = inputs.tokens
            channels = np.arange(math.prod(shape)) % x.shape[-1]
            for_one_layer = x[..., channels].reshape(*x.shape[:2], 1, *shape)
            context = context._replace(all_layer_inputs=for_one_layer)
        for attention in find_nodes(block, Attention).values():
            if isinstance(attention.state, SharedTokenState):
                keys = _constant_keys(attention, context)
                context = context.with_shared_keys({attention.state.name: keys})
        return context

    def _compiled(
        self, function: Callable[..., jax.Array], *, extra_padding: bool = False
    ) -> Callable[..., np.ndarray]:
        """`function`, with the part as its first argument.

        The weights are made within the program, so they take memory only while it runs.
        """

        @jax.jit
        def run(noise: jax.Array, *inputs: jax.Array) -> jax.Array:
            layout = self.setting.layout
            part = _with_weights(self.part.module(), noise, layout, extra_padding=extra_padding)
            if extra_padding:
                part = map_nodes(lambda _, state: _with_wider_axes(state), part, SequenceState)
            return function(part, *inputs)

        return lambda *inputs: np.asarray(to_host(run(self.noise, *inputs)), np.float32)


def layer_input_shape(model: nnx.Module, layout: Layout) -> tuple[int, ...] | None:
    """That of one token's input to one block. The model's weights needn't have values."""

    def for_one_token() -> jax.Array | None:
        ids = jnp.zeros((layout.shards("batch"), 1), jnp.int32)
        return _layer_inputs(_with_weights(model, jnp.asarray(_NOISE), layout), ids)

    for_layers = jax.eval_shape(for_one_token)
    return None if for_layers is None else for_layers.shape[3:]


def _with_weights(
    part: nnx.Module, noise: jax.Array, layout: Layout, *, extra_padding: bool = False
) -> nnx.Module:
    """An abstract `part`, with made-up values in every array."""

    def fill(_: str, variable: nnx.Variable) -> nnx.Variable:
        if not hasattr(variable, "declaration"):
            return variable
        weights = _weights(noise, variable.declaration, layout, extra_padding)
        return variable.declaration.holding(type(variable), weights)

    part = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), part)
    return map_nodes(fill, part, nnx.Variable)


def _layer_inputs(model: nnx.Module, ids: jax.Array) -> jax.Array | None:
    """What a decoder would give each of its blocks beside the hidden states, if anything."""
    if not (hasattr(model, "embed_for_layers") and hasattr(model, "embed_ids")):
        return None
    return model.embed_for_layers(ids, model.embed_ids(ids))


def _constant_keys(reader: Attention, context: Context) -> VisibleKeys:
    rows, length = context.tokens.slots.shape
    shape = rows, reader.layout.padded(reader.kv_heads), length
    new = KeyValues(jnp.ones((*shape, reader.head_dim)), jnp.ones((*shape, reader.value_dim)))
    return VisibleKeys(new, context.tokens, window=reader.window)


def _weights(
    noise: jax.Array, declaration: Declaration, layout: Layout, extra_padding: bool
) -> jax.Array:
    """Each depends on its indices alone, and so is the same under any padding."""
    axes = declaration.axes
    shape = [_wider(axis, layout) if extra_padding else layout.padded(axis) for axis in axes]
    indices = jnp.indices(shape, sparse=True)
    values = noise[sum(index * (37 * dim + 11) for dim, index in enumerate(indices)) % len(noise)]
    if len(declaration.groups) > 1:
        values *= 2 / math.sqrt(math.prod(axis.size for axis in declaration.groups[-1]))
    else:  # a scale, a bias or a variance
        values = 0.5 + values / 4
    return layout.store(with_zero_padding(values, declaration, layout), axes)


def _with_wider_axes(state: SequenceState) -> SequenceState:
    wider = state.at(state.path)
    wider.axes = tuple(Axis(axis.name, _wider(axis, state.layout)) for axis in state.axes)
    return wider


def _wider(axis: Axis, layout: Layout) -> int:
    """Its size with more padding than the mesh needs, if that needs any."""
    return layout.padded(axis) * (2 if _is_padded(axis, layout) else 1)


def _is_padded(axis: Axis, layout: Layout) -> bool:
    return axis.name not in _PADDED_BY_US and axis.size % layout.shards(axis.name) != 0


def _differ(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    return not np.linalg.norm(first - second) <= tolerance * np.linalg.norm(first)
