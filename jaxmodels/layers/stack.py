"""A model's blocks: the one place that loops over them, rematerializes them and sizes caches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import StackedLayer
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.matmul import PRODUCT
from jaxmodels.kernels.reference import Platform
from jaxmodels.layers.attention import Attention, AttentionContext, padded_mask
from jaxmodels.layers.cache import CacheSpec, LayerCache
from jaxmodels.layers.dropout import Key, Keyed, with_dropout_key
from jaxmodels.layers.intermediates import Sown, keep_sown, sown_in
from jaxmodels.layers.linear import Switchable
from jaxmodels.layers.pipeline import Microbatches, run_pipeline, stage_slots
from jaxmodels.layers.split_convolution import guard_gradient
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import keep_gathered
from jaxmodels.sharding.layout import Layout, over_stages, pad_to
from jaxmodels.sharding.parameters import (
    Role,
    Stack,
    copied,
    find_nodes,
    map_nodes,
    paths_with_role,
)
from jaxmodels.sharding.stacking import abstract_one_of, joined, one_of, stacked
from jaxmodels.sharding.tokens import constrain_stream, sequence_multiple

Caches = tuple[LayerCache | None, ...]
Run = tuple[tuple[int, ...], ...]  # a repeating pattern: the blocks at each of its places


class Pass(NamedTuple):
    states: list[jax.Array]  # each block's input, and then the last one's output
    caches: Caches
    router_logits: tuple[jax.Array, ...]  # of the blocks that have experts


class BlockStack(Keyed, nnx.List):
    """Blocks that each map `(x, context, cache)` to `(x, cache)`, and any router logits.

    It starts as a list, whose blocks may differ and run one after another. Like blocks may then be
    stored as one, whose parameters have leading axes: of stages if it is `pipelined`, and of layers
    for `lax.scan` if it is `scanned`. The first such is the attribute `each`, and any others are
    `each_1`, `each_2` and so on.
    """

    def __init__(self, blocks: Iterable[Any], layout: Layout) -> None:
        super().__init__(blocks)
        self.layout = layout
        self.stacks: tuple[Stack, ...] = ()  # the layers in each of `each`, `each_1` and so on
        self.runs: tuple[int, ...] = ()  # if it is scanned, how many of those each loop runs
        self.rematerialize = False  # whether the backward pass computes each block again
        self.key = nnx.data(None)  # for dropout
        self.rows = nnx.data(None)

    def __call__(self, x: jax.Array, context: Any, caches: Caches | None = None) -> Pass:
        layout, seq, stacks = self.layout, x.shape[1], self._stacks()
        x, context = _with_even_sequence(layout, x, context, has_cache=bool(caches))
        own = caches or (None,) * len(stacks)
        if stages := self._stages():
            parts = Microbatches.of(layout, x, context, has_cache=bool(caches))
            x, own, records = run_pipeline(self._through_blocks, parts, x, context, own)
        else:
            x, own, records = self._through_blocks(x, context, own, None)

        def of_layer(index: tuple[int, ...], array: jax.Array) -> jax.Array:
            whole = parts.from_stage(array[:, *index[:-1]], index[-1]) if stages else array[index]
            return whole[:, :seq]

        by_layer = {
            layer: jax.tree.map(partial(of_layer, index), record)
            for stack, record in zip(stacks, records, strict=True)
            for layer, index in stack.places.items()
        }
        ordered = [by_layer[layer] for layer in sorted(by_layer)]
        routed = tuple(logits for _, logits in ordered if logits is not None)
        return Pass([*(state for state, _ in ordered), x[:, :seq]], own, routed)

    def __iter__(self) -> Iterator[Any]:
        self._require_a_list()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self._require_a_list()
        return super().__getitem__(index)

    def __delitem__(self, index: int | slice) -> None:
        super().__delitem__(index)
        # Flax moves the later blocks up, and keeps the last under its old number as well.
        if hasattr(self, left_behind := str(len(self))):
            delattr(self, left_behind)

    def _require_a_list(self) -> None:
        if self._stages():
            raise JaxModelsError(
                "Under pp the blocks are stacked in `each`, `each_1` and so on, and are no list. "
                "To get at one block, jm.reshard the model to a mesh without pp."
            )

    @property
    def slots(self) -> int:
        """How many blocks a device runs: all of them, or in a pipeline one stage's."""
        return sum(len(stack.numbers) for stack in self._stacks()) // (self._stages() or 1)

    def single_blocks(self) -> list[Any]:
        """Each stored block, declared as one layer. If it is stacked, its arrays still are."""
        return [one_of(block) for block in self._stored()] if self.stacks else list(self)

    def _through_blocks(self, x: jax.Array, context: Any, caches: Caches, rows: Any) -> tuple:
        """The output, the new caches, and each stored block's input and router logits."""
        entries = zip(self._stored(), self._stacks(), caches, strict=True)
        written: list[LayerCache | None] = []
        records: list[tuple] = []
        for count in self.runs:
            blocks, stacks, entered = zip(*islice(entries, count), strict=True)
            x, new, later = self._scan(blocks, stacks, entered, x, context, rows)
            written, records = [*written, *new], records + later
        for index, (block, stack, own) in enumerate(entries):  # none are left if it is scanned
            name = _group_name(index) if self.stacks else index
            y, own, logits = self._run(name, block, x, (context, own), _numbers(stack), None, rows)
            x, written, records = y, [*written, own], [*records, (x, logits)]
        return x, tuple(written), records

    def _scan(
        self, blocks: tuple, stacks: tuple, caches: Caches, x: jax.Array, context: Any, rows: Any
    ) -> tuple:
        def step(carry: tuple, each: tuple) -> tuple:
            # The caches are carried, since a loop's output would be a second copy of them.
            (x, caches), (turn, layers, blocks) = carry, each
            records, written = [], []
            for block, own, layer in zip(blocks, caches, layers, strict=True):
                y, own, logits = self._run("each", block, x, (context, own), layer, turn, rows)
                records.append((x, logits))
                x = y.astype(x.dtype)  # a loop's carry keeps its dtype
                written.append(own)
            return (x, tuple(written)), (records, [sown_in(block) for block in blocks])

        records: list[tuple]
        sown: list[Sown]
        layers = [_numbers(stack) for stack in stacks]
        turns = jnp.arange(len(layers[0]))
        (x, caches), (records, sown) = jax.lax.scan(step, (x, caches), (turns, layers, blocks))
        for block, of_all_layers in zip(blocks, sown, strict=True):
            keep_sown(block, of_all_layers)
        return x, caches, records

    def _run(
        self, name: Any, block: Any, x: jax.Array, args: tuple, layer: Any, turn: Any, rows: Any
    ) -> tuple:
        """One block, or in a pipeline one on each stage. `turn` is its place in a scan."""
        if self._stages():
            call, args = (
                _on_stages(self.layout, self.rematerialize),
                (*args, self.key, layer, turn, rows),
            )
            return run_block(
                f"layers.{name}", block, x, args, self.layout, self.rematerialize, call
            )
        prepared = _keyed(one_of(block) if self.stacks else block, self.key, layer, rows)
        args = args[0], _of_turn(args[1], turn)
        y, own, logits = run_block(
            f"layers.{name}", prepared, x, args, self.layout, self.rematerialize
        )
        if prepared is not block:
            keep_sown(block, sown_in(prepared))
        return y, own.stack if isinstance(own, StackedLayer) else own, logits

    def _stored(self) -> list[Any]:
        """The blocks as they are kept, each of which has one entry in a cache."""
        return [getattr(self, _group_name(i)) for i in range(len(self.stacks))] or list(self)

    def _stacks(self) -> Sequence[Stack]:
        return self.stacks or [Stack((), (layer,)) for layer in range(len(self))]

    def _stages(self) -> int:
        """Or 0, if it is no pipeline."""
        last = self.stacks[0].axes[-1] if self.stacks else None
        return last.size if last and last.name == "stage" else 0


def pipelined(stack: BlockStack) -> BlockStack:
    """`stack`, with its blocks shared out among the stages of its mesh, if that has several."""
    if (stages := stack.layout.shards("stage")) == 1 or not len(stack):
        return stack
    slots = [Stack.along("stage", slot) for slot in stage_slots(block_types(stack), stages)]
    return _grouped(stack.layout, [(slot, joined(stack, slot, stack.layout)) for slot in slots])


def scanned(stack: BlockStack) -> BlockStack:
    """The abstract `stack`, with each repeating pattern of its blocks stored for one loop."""
    blocks = [*map(abstract_one_of, stack._stored())] if stack.stacks else list(stack)
    runs, slots, groups = list(_runs(block_types(blocks))), stack._stacks(), []
    for turns in (turns for run in runs for turns in run):
        numbers = tuple(number for turn in turns for number in slots[turn].numbers)
        layers = Stack((Axis("layer", len(turns)), *slots[0].axes), numbers)
        groups.append((layers, stacked(blocks[turns[0]], layers, stack.layout)))
    result = _grouped(stack.layout, groups)
    result.runs = tuple(map(len, runs))
    return result


def block_types(stack: Sequence[Any]) -> list[int]:
    """For each block of a list, the number of the first that has the same modules and settings."""
    first: dict[Any, int] = {}
    return [first.setdefault(jax.tree.structure(block), i) for i, block in enumerate(stack)]


def block_projections(model: Any) -> set[str]:
    """The paths of the weights in its blocks that quantization and LoRA take."""
    stacks = tuple(f"{path}." for path in find_nodes(model, BlockStack))
    return {path for path in paths_with_role(model, Role.PROJECTION) if path.startswith(stacks)}


def cache_specs(stack: BlockStack, usual: CacheSpec, *, sliding: bool) -> tuple[CacheSpec, ...]:
    """What each stored block needs. One whose attention isn't ours gets the `usual` entry."""

    def spec(block: Any, layers: Stack) -> CacheSpec:
        sizes = {axis.name: axis.size for axis in layers.axes}
        stages = sizes.get("stage", 0)
        turns = sizes.get("layer", 1 if stages else 0)  # so that an array's rank tells its axes
        if len(found := [*find_nodes(block, Attention).values()]) > 1:
            raise JaxModelsError(
                f"A {type(block).__name__} has {len(found)} attentions, and a block has one cache. "
                "Give each its own block."
            )
        if not found:
            return replace(usual, stacked=turns, stages=stages)
        window = found[0].window if sliding else None
        return CacheSpec(found[0].kv_heads.size, found[0].head_dim, window, turns, stages)

    return tuple(map(spec, stack._stored(), stack._stacks()))


def run_block(
    name: str,
    block: Any,
    x: jax.Array,
    args: tuple,
    layout: Layout,
    rematerialize: bool,
    call: Callable | None = None,
) -> Any:
    """Call one of several like blocks. They are traced once, however many there are."""
    if call is None:
        # `nnx.capture` can wrap a block's methods, which a trace from before wouldn't show.
        call = _call if sown_in(block) else _jitted_call
    if rematerialize:
        call = partial(_rematerialized_call, platform_of(layout), call)
    with jax.named_scope(name):
        result, sown = call(block, x, args)
    result = guard_gradient(layout, call, block, x, args, result)
    keep_sown(block, sown)
    return result


def _with_even_sequence(
    layout: Layout, x: jax.Array, context: Any, *, has_cache: bool
) -> tuple[jax.Array, Any]:
    """With tokens added at the end, which nothing sees, so that the sequence can be split."""
    seq, multiple = x.shape[1], sequence_multiple(layout)
    if multiple == 1 or seq == 1:
        return x, context
    if (length := seq + -seq % multiple) > seq:
        if not isinstance(context, AttentionContext):  # an encoder's is only masks to add
            context = jax.tree.map(lambda mask: padded_mask(mask, seq, length), context)
        else:
            context = context.padded(seq, length, has_cache=has_cache)
    return constrain_stream(layout, pad_to(x, [len(x), length])), context


def _grouped(layout: Layout, groups: Sequence[tuple[Stack, Any]]) -> BlockStack:
    result = BlockStack([], layout)
    result.stacks = tuple(layers for layers, _ in groups)
    for number, (_, block) in enumerate(groups):
        setattr(result, _group_name(number), block)
    return result


def _numbers(stack: Stack) -> np.ndarray:
    """Of its layers, in its shape. An empty slot has -1."""
    numbers = [-1 if number is None else number for number in stack.numbers]
    return np.array(numbers, np.int32).reshape([axis.size for axis in stack.axes])


def _keyed(block: Any, key: Key, layer: Any, rows: Any) -> Any:
    return block if key is None else with_dropout_key(block, jax.random.fold_in(key, layer), rows)


def _of_turn(entry: Any, turn: Any) -> LayerCache | None:
    return entry if entry is None or turn is None else StackedLayer(entry, turn)


def _runs(types: Sequence[int]) -> Iterable[Run]:
    """Cover the layers in order, each time with the pattern whose repeats reach farthest."""
    start = 0
    while rest := types[start:]:
        period, repeats = 1, 1
        for length in range(1, len(rest) // 2 + 1):
            starts = range(0, len(rest), length)
            count = len([*takewhile(rest[:length].__eq__, (rest[i : i + length] for i in starts))])
            if count > 1 and count * length > repeats * period:
                period, repeats = length, count
        stop = start + period * repeats
        yield tuple(tuple(range(start + place, stop, period)) for place in range(period))
        start = stop


def _group_name(number: int) -> str:
    return f"each_{number}" if number else "each"


def _call(block: Any, x: jax.Array, args: tuple) -> tuple[Any, Sown]:
    block = copied(block)  # sowing changes it, and a backward pass may call this again
    if (ranks := getattr(args and args[0], "adapter_ranks", None)) is not None:
        block = map_nodes(lambda _, layer: layer.using(ranks), block, Switchable)
    result = block(x, *args)
    if not args:  # it takes no context and no cache
        return result, sown_in(block)
    name, cache = type(block).__name__, args[1]
    if not (isinstance(result, tuple | list) and len(result) in (2, 3)):
        raise JaxModelsError(f"A {name} must return its output and its cache, as (x, cache).")
    is_stale = cache is not None and (result[1] is cache or result[1] is None)
    if is_stale and find_nodes(block, Attention):
        raise JaxModelsError(f"A {name} must return the new cache that its attention returns.")
    return (*result, None)[:3], sown_in(block)


_jitted_call = jax.jit(_call)


@cache
def _on_stages(layout: Layout, rematerialize: bool) -> Callable:
    """`_call`, for a block and arguments that have an axis of stages."""

    @jax.jit
    def call(blocks: Any, x: jax.Array, args: tuple) -> tuple:
        contexts, entry, key, layers, turn, rows = args

        def on_one(block: Any, x: jax.Array, context: Any, entry: Any, *place: Any) -> tuple:
            only = jax.tree.map(lambda each: each[:, 0], entry) if turn is None else None
            own = only or _of_turn(entry, turn)
            block = _keyed(one_of(block), key, *place)
            (y, own, logits), sown = _jitted_call(block, x, (context, own))
            if jax.tree.leaves(sown):
                raise JaxModelsError(
                    f"A {type(block).__name__} sows values, and under pp those can't be kept. "
                    "jm.reshard the model to a mesh without pp."
                )
            own = jax.tree.map(lambda each: each[:, None], own) if only else own and own.stack
            return jnp.where(place[0] >= 0, y.astype(x.dtype), x), own, logits

        axes = (0, 0, 0, 1, 0, 0), (0, 1, 0)
        with over_stages(True):
            mapped = jax.vmap(on_one, *axes, spmd_axis_name=layout.mesh_axes("stage"))
            return mapped(blocks, x, contexts, entry, layers, rows), {}

    if rematerialize:
        return call
    # From a loop, XLA keeps every step of a norm or an activation: over twice the memory.
    only_products = jax.checkpoint_policies.save_only_these_names(PRODUCT)
    return jax.checkpoint(call, policy=only_products, prevent_cse=False)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rematerialized_call(platform: Platform, call: Callable, *inputs: Any) -> Any:
    """As `jax.checkpoint`, but in the form with which the platform's compiler saves the memory."""
    return call(*inputs)


@partial(jax.jit, static_argnums=(0, 1))
def _rematerialized_backward(
    platform: Platform, call: Callable, inputs: tuple, gradients: Any
) -> tuple:
    def backward(inputs: tuple, gradients: Any) -> tuple:
        with keep_gathered(True):
            found = jax.vjp(call, *inputs)[1](gradients)
        return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, found)

    return platform.rematerialized(backward, inputs, gradients)


_rematerialized_call.defvjp(
    lambda _, call, *inputs: (call(*inputs), inputs), _rematerialized_backward
)
