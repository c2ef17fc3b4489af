"""The engine's compiled programs. Only shapes tell two calls apart: every option is an argument."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.engine import choosing
from jaxmodels.engine.choosing import Chosen
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.paged import PageTable
from jaxmodels.kernels.reference import Platform
from jaxmodels.layers.state.paged import NO_WINDOW, PagedCache, Pool, PoolSpec
from jaxmodels.layers.state.specs import TokenStateSpec
from jaxmodels.modeling.decoder import state_specs
from jaxmodels.sharding.hosts import spans_hosts

Leaves = list[jax.Array]  # flattening a model or a pool at each step would take milliseconds

PADDING = -1
PREVIOUS = -3  # an id of `PREVIOUS - row` stands for the token that this row chose a step before


class Rows(NamedTuple):
    """What the host knows of each row of a step. These are few arrays, since each takes time."""

    ids: Int[Array, "batch seq"]
    facts: Int[Array, "batch 3"]  # the tokens before it, its rotary length, and its adapter
    tables: Int[Array, "batch windows width"]
    images: Float[Array, "batch seq embed"] | None  # their tokens, where `ids` has IMAGE


class States(NamedTuple):
    hidden: Float[Array, "batch seq embed"]
    last: Float[Array, "batch 1 embed"]  # of each row's last token
    finite: Bool[Array, " batch"]  # on every host: gathered later, it would wait for the next step


class Programs(NamedTuple):
    forward: Any
    choose: Any
    burst: Any
    copy_page: Any


@lru_cache(maxsize=32)  # so that engines for one architecture and mesh share their code
def compiled_programs(model: Any, head: Any, spec: PoolSpec, most_rows: int) -> Programs:
    """For the structures of a model and of its head. Both, and the pool, come as their leaves."""
    pool_of = partial(jax.tree.unflatten, jax.tree.structure(spec.abstract()))

    def forward(weights: Leaves, pool: Leaves, *args: Any) -> tuple[Leaves, States]:
        written, states = _forward(model.unflatten(weights), pool_of(pool), *args)
        return jax.tree.leaves(written), states

    def burst(weights: Leaves, pool: Leaves, *args: Any) -> tuple[Leaves, jax.Array, Chosen]:
        written, finite, chosen = _burst(model.unflatten(weights), pool_of(pool), *args)
        return jax.tree.leaves(written), finite, chosen

    def copy_page(pool: Leaves, moves: jax.Array) -> Leaves:
        return jax.tree.leaves(_copy_page(pool_of(pool), moves))

    platform = platform_of(spec.layout)
    return Programs(
        _jit(forward, platform, donate_argnums=1),
        _compiled_choose(head, spec.page_size, most_rows, platform),
        _jit(burst, platform, donate_argnums=1),
        _jit(copy_page, platform, donate_argnums=0),
    )


@lru_cache(maxsize=32)
def _compiled_choose(head: Any, page_size: int, most_rows: int, platform: Platform) -> Any:
    def choose(weights: Leaves, *args: Any) -> Chosen:
        return choosing.choose(most_rows, page_size, head.unflatten(weights), *args)

    return _jit(choose, platform)


def _jit(function: Any, platform: Platform, **options: Any) -> Any:
    return jax.jit(function, compiler_options=dict(platform.compiler_options or {}), **options)


def _forward(
    model: Any, pool: Pool, rows: Rows, previous: jax.Array, adapters: jax.Array | None
) -> tuple[Pool, States]:
    layout, spec = model.layout, pool.spec
    ids, facts, tables, images = jax.tree.map(lambda x: layout.constrain(x, "batch"), rows)
    starts, rotary_lengths, adapter = facts.T
    token_mask, is_image = ids != PADDING, ids == IMAGE
    ids = jnp.where(ids <= PREVIOUS, previous.take(PREVIOUS - ids, mode="clip"), ids)
    # A draft model may have fewer tokens than the model that it guesses for.
    words = ids.clip(0, model.config.vocab_size - 1)
    cache = PagedCache(
        layers=pool.layers,
        lengths=starts,
        min_lengths=None,
        capacity=spec.slots(NO_WINDOW),
        specs=state_specs(model.model),
        layout=layout,
        tables={
            w: PageTable(tables[:, i, None], spec.page_size) for i, w in enumerate(spec.windows)
        },
        rotary_lengths=rotary_lengths,
        adapter_ranks=None if adapters is None else adapters[adapter, None],
    )
    if images is None:
        output = model.model(words, token_mask, cache=cache)
    else:
        embeds = jnp.where(is_image[..., None], images, model.model.embed_ids(words))
        output = model.model(None, token_mask, inputs_embeds=embeds, cache=cache)

    hidden, slots = output.last_hidden_state, starts[:, None] + jnp.arange(ids.shape[1])
    last = jnp.maximum(token_mask.sum(axis=1) - 1, 0)
    finite = (jnp.isfinite(hidden).all(axis=2) | ~token_mask).all(axis=1)
    states = States(
        layout.constrain(hidden, "batch"),
        layout.constrain(jnp.take_along_axis(hidden, last[:, None, None], axis=1), "batch"),
        layout.constrain(finite, None if spans_hosts(layout.mesh) else "batch"),
    )
    places = jnp.where(token_mask, cache.tables[NO_WINDOW].locate(slots), cache.capacity)
    places, ids = (x.reshape(len(pool.ids), -1) for x in (places, ids))
    written = jax.vmap(lambda old, at, new: old.at[at].set(new, mode="drop"))(pool.ids, places, ids)
    return pool.holding(output.cache.layers, written), states


def _burst(
    model: Any,
    pool: Pool,
    rows: Rows,
    adapters: jax.Array | None,
    choices: jax.Array,
    allowed: jax.Array,
    ends: Int[Array, " ids"],
) -> tuple[Pool, Bool[Array, " batch"], Chosen]:
    """Run each row on the token that the one before it chose.

    A token among `ends` is the last to be run. It can't be skipped, as the host counts it cached.
    """

    def turn(state: tuple) -> tuple:
        at, _, token, pool, results = state
        row, *options = jax.tree.map(lambda x: x[at, None], (rows, choices, allowed))
        # Or XLA would widen whole weights before the loop, where that fuses with nothing.
        own, _ = jax.lax.optimization_barrier((model, at))
        pool, states = _forward(own, pool, row._replace(ids=token[:, None]), token, adapters)
        arrays = states.last, *options, pool.ids, row.tables
        chosen = choosing.choose(1, pool.spec.page_size, own.head, *arrays)
        new = states.finite, chosen
        results = jax.tree.map(lambda old, new: old.at[at].set(new[0]), results, new)
        return at + 1, (token == ends).any(), chosen.tokens, pool, results

    def goes_on(state: tuple) -> jax.Array:
        at, has_ended, *_ = state
        return (at < (rows.ids != PADDING).sum()) & ~has_ended

    nothing = jnp.ones(len(rows.ids), bool), Chosen.empty(len(rows.ids), model.config.vocab_size)
    *_, pool, results = jax.lax.while_loop(goes_on, turn, (0, False, rows.ids[0], pool, nothing))
    finite, chosen = jax.tree.map(model.layout.constrain, results)
    return pool.holding(pool.layers, pool.ids), finite, chosen


def _copy_page(pool: Pool, moves: Int[Array, "copies windows 2"]) -> Pool:
    """For each data-parallel copy and each window, copy one page to another."""
    spec = pool.spec

    def copy(window: int, axes: tuple[str | None, ...], x: jax.Array) -> jax.Array:
        axis = axes.index(None)  # of the slots

        def on_device(x: jax.Array, moves: jax.Array) -> jax.Array:
            # As a gather and a scatter. With slices, XLA's CPU backend copies the whole array.
            source, target = moves[0, spec.windows.index(window), :, None] * spec.page_size
            lead, slots = (slice(None),) * axis, jnp.arange(spec.page_size)
            return x.at[*lead, target + slots].set(x[*lead, source + slots])

        return spec.layout.on_each_device(on_device, [axes, ("batch",)], axes)(x, moves)

    layers = tuple(
        jax.tree.map(partial(copy, each.window or NO_WINDOW, each.axis_names), layer)
        if isinstance(each, TokenStateSpec)
        else layer
        for each, layer in zip(spec.layers, pool.layers, strict=True)
    )
    return pool.holding(layers, copy(NO_WINDOW, ("batch", None), pool.ids))
