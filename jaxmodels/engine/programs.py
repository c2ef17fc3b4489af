"""The engine's compiled programs. Only shapes tell two calls apart: every option is an argument.

A step is `forward`, which runs the blocks, and then `sample`, which runs the head and the sampler.
They are apart so that the host can read the last step's tokens in between, and work out which
tokens a grammar allows. `multi_step` runs both in a loop, for a sequence that decodes alone.
For an encoder-decoder, `encode` comes before a sequence's first step.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxmodels.engine.options import MOST_TOP_LOGPROBS
from jaxmodels.engine.row_options import PackedOptions, RowCounts, needed_sampler, unpack, with_bias
from jaxmodels.engine.sampling import (
    NO_TOKEN,
    History,
    Sampler,
    Scores,
    argmax,
    fold_in,
    prefer_timestamps,
)
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.paged import PageTable
from jaxmodels.kernels.platform import Platform
from jaxmodels.layers.context import Source, StateSlots
from jaxmodels.layers.head import Head
from jaxmodels.layers.image_tokens import ImageTokens
from jaxmodels.layers.state.cache import has_sequence_state
from jaxmodels.layers.state.paged import NO_WINDOW, PagedCache, Pool, PoolSpec
from jaxmodels.layers.state.specs import SourceStateSpec, TokenStateSpec
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.decoder import state_specs
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM, as_source, run_encoder
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.sharding.hosts import spans_hosts

Leaves = list[jax.Array]  # flattening a model or a pool at each step would take milliseconds
Structure = Any  # a PyTreeDef, which JAX doesn't offer as a type
PageTables = Int[Array, "batch windows width"]
AllowedBits = UInt8[Array, "batch vocab/8"]
AdapterRanks = Bool[Array, "adapters rank"]  # which ranks of the joined LoRA each adapter owns
_Chosen = tuple[jax.Array, jax.Array, jax.Array]  # tokens, and a beam's best scores and their ids

# Besides `prompts.IMAGE`, these stand in for ids.
PADDING = -1
PREVIOUS = -3  # `PREVIOUS - row` is the token which that row sampled in the step before


class Rows(NamedTuple):
    """What the host knows of each row of a step. These are few arrays, since each takes time."""

    ids: Int[Array, "batch seq"]
    # The tokens before it, its rotary length, its adapter, and how far images have shifted it.
    scalars: Int[Array, "batch 4"]
    tables: PageTables
    images: ImageTokens | None = None  # where `ids` has IMAGE
    state_slots: StateSlots | None = None
    sources: Int[Array, "batch 1+width"] | None = None  # each source's length, and then its pages


class HiddenStates(NamedTuple):
    all: Float[Array, "batch seq embed"]
    last: Float[Array, "batch 1 embed"]  # of each row's last token
    is_finite: Bool[Array, " batch"]  # on every host: gathering it later would wait for a step


class Sampled(NamedTuple):
    """Whole on every device, so that any host can read it without waiting for a later step."""

    tokens: Int[Array, " max_rows"]  # NO_TOKEN where a logit wasn't finite
    logprobs: Float[Array, "batch 1+top"]  # of each token, and then of the likeliest ones
    top_ids: Int[Array, "batch top"]  # for a beam, those of its best scores
    beam_scores: Float[Array, "batch top"]  # log-probabilities, after the penalties and the mask

    @classmethod
    def empty(cls, rows: int, vocab_size: int) -> "Sampled":
        top = min(MOST_TOP_LOGPROBS, vocab_size)
        return cls(
            tokens=jnp.full(rows, NO_TOKEN, jnp.int32),
            logprobs=jnp.zeros((rows, 1 + top), jnp.float32),
            top_ids=jnp.zeros((rows, top), jnp.int32),
            beam_scores=jnp.zeros((rows, top), jnp.float32),
        )


class Programs(NamedTuple):
    """Each is the function of its name below, on the leaves of the model and of the pool."""

    encode: jax.stages.Wrapped
    forward: jax.stages.Wrapped
    sample: jax.stages.Wrapped
    multi_step: jax.stages.Wrapped
    copy_page: jax.stages.Wrapped


@lru_cache(maxsize=32)  # so that engines for one architecture and mesh share their code
def compiled_programs(model: Structure, head: Structure, spec: PoolSpec, max_rows: int) -> Programs:
    """For a model and a head that have these structures, and steps of up to `max_rows` rows."""
    pool_of = partial(jax.tree.unflatten, jax.tree.structure(spec.abstract()))

    def encode(
        weights: Leaves, pool: Leaves, rows: Rows, ranks: AdapterRanks | None, source: jax.Array
    ) -> Leaves:
        return jax.tree.leaves(
            _encode(model.unflatten(weights), pool_of(pool), rows, ranks, source)
        )

    def forward(
        weights: Leaves, pool: Leaves, rows: Rows, previous: jax.Array, ranks: AdapterRanks | None
    ) -> tuple[Leaves, HiddenStates]:
        new_pool, hidden = _forward(model.unflatten(weights), pool_of(pool), rows, previous, ranks)
        return jax.tree.leaves(new_pool), hidden

    def multi_step(
        weights: Leaves, pool: Leaves, rows: Rows, ranks: AdapterRanks | None, *options: jax.Array
    ) -> tuple[Leaves, jax.Array, Sampled]:
        last = _multi_step(model.unflatten(weights), pool_of(pool), rows, ranks, *options)
        return jax.tree.leaves(last.pool), last.is_finite, last.sampled

    def copy_page(pool: Leaves, moves: jax.Array) -> Leaves:
        return jax.tree.leaves(_copy_page(pool_of(pool), moves))

    platform = platform_of(spec.layout)
    return Programs(
        encode=_jit(encode, platform, donate=1),
        forward=_jit(forward, platform, donate=1),
        sample=_compiled_sample(head, spec.page_size, max_rows, platform),
        multi_step=_jit(multi_step, platform, donate=1),
        copy_page=_jit(copy_page, platform, donate=0),
    )


def abstract_rows(spec: PoolSpec, rows: int, width: int) -> Rows:
    """To compile `forward` for a step of text, with that many `rows` on all replicas together."""

    def column(*shape: int) -> jax.Array:
        array = jax.ShapeDtypeStruct((rows, *shape), jnp.int32, sharding=spec.layout.sharding())
        return cast(jax.Array, array)

    state_slots = None
    if has_sequence_state(spec.layers):
        in_order = width > 1 and rows > spec.layout.shards("batch")
        state_slots = StateSlots(column(1), column(1), column(1), in_order)
    tables = column(len(spec.windows), spec.table_width)
    sources = column(1 + spec.source_table_width) if spec.source_pages else None
    return Rows(column(width), column(4), tables, None, state_slots, sources)


@lru_cache(maxsize=32)  # apart from the others, since the size of the pool doesn't change it
def _compiled_sample(
    head: Structure, page_size: int, max_rows: int, platform: Platform
) -> jax.stages.Wrapped:
    def sample(weights: Leaves, *arrays: jax.Array) -> Sampled:
        return _sample(head.unflatten(weights), *arrays, page_size=page_size, max_rows=max_rows)

    return _jit(sample, platform)


def _jit(
    function: Callable[..., object], platform: Platform, donate: int | None = None
) -> jax.stages.Wrapped:
    options = dict(platform.compiler_options or {})
    return jax.jit(function, donate_argnums=donate, compiler_options=options)


# The blocks


def _encode(
    model: Seq2SeqLM, pool: Pool, rows: Rows, ranks: AdapterRanks | None, source: jax.Array
) -> Pool:
    """Run the encoder, and write each cross-attention's keys and values to the rows' pages.

    The decoder's own blocks do that, however they are stored, as they pass over a token of padding.
    """
    rows, source = jax.tree.map(
        lambda array: model.layout.constrain(array, "batch"), (rows, source)
    )
    cache = _paged_cache(model, pool, rows, ranks)
    assert cache.source_lengths is not None
    is_text = source.ndim == 2
    mask = jnp.arange(source.shape[1]) < cache.source_lengths[:, None] if is_text else None
    inputs = Inputs(source, mask, None, None)
    hidden, tokens = as_source(
        inputs, run_encoder(model, inputs, adapter_ranks=cache.adapter_ranks)
    )
    tokens = tokens._replace(token_mask=tokens.token_mask & (cache.source_lengths[:, None] > 0))
    padding = jnp.zeros_like(rows.ids)
    output = model.model(padding, padding, source=Source(hidden, tokens), cache=cache)
    assert output.cache is not None
    return pool.holding(output.cache.layers, pool.ids)


def _forward(
    model: CausalLM, pool: Pool, rows: Rows, previous: jax.Array, ranks: AdapterRanks | None
) -> tuple[Pool, HiddenStates]:
    """`previous` has the tokens that the last step sampled."""
    layout = model.layout
    rows = jax.tree.map(lambda array: layout.constrain(array, "batch"), rows)
    token_mask = rows.ids != PADDING
    from_previous = previous.take(PREVIOUS - rows.ids, mode="clip")
    ids = jnp.where(rows.ids <= PREVIOUS, from_previous, rows.ids)
    # A draft model may have fewer tokens than the model that it guesses for.
    valid_ids = ids.clip(0, model.config.vocab_size - 1)

    cache = _paged_cache(model, pool, rows, ranks)
    if rows.images is None:
        output = model.model(valid_ids, token_mask, cache=cache)
    else:
        output = model.model(valid_ids, token_mask, images=rows.images, cache=cache)

    hidden = output.last_hidden_state
    last_column = jnp.maximum(token_mask.sum(axis=1) - 1, 0)
    last = jnp.take_along_axis(hidden, last_column[:, None, None], axis=1)
    is_finite = (jnp.isfinite(hidden).all(axis=2) | ~token_mask).all(axis=1)
    hidden_states = HiddenStates(
        all=layout.constrain(hidden, "batch"),
        last=layout.constrain(last, "batch"),
        is_finite=layout.constrain(is_finite, None if spans_hosts(layout.mesh) else "batch"),
    )
    assert output.cache is not None
    cached_ids = _write_ids(pool.ids, cache, ids, token_mask)
    return pool.holding(output.cache.layers, cached_ids), hidden_states


def _paged_cache(model: CausalLM, pool: Pool, rows: Rows, ranks: AdapterRanks | None) -> PagedCache:
    spec = pool.spec
    starts, rotary_lengths, adapters, shifts = rows.scalars.T
    tables = {
        window: PageTable(rows.tables[:, index, None], spec.page_size)
        for index, window in enumerate(spec.windows)
    }
    source_lengths = source_table = None
    if rows.sources is not None:
        source_lengths = rows.sources[:, 0]
        source_table = PageTable(rows.sources[:, None, 1:], spec.page_size)
    return PagedCache(
        layers=pool.layers,
        lengths=starts,
        min_lengths=None,
        capacity=spec.slots(NO_WINDOW),
        specs=state_specs(model.model),
        layout=model.layout,
        tables=tables,
        rotary_lengths=rotary_lengths,
        adapter_ranks=None if ranks is None else ranks[adapters, None],
        state_slots=rows.state_slots,
        first_shifts=shifts,
        source_lengths=source_lengths,
        source_table=source_table,
    )


def _write_ids(
    cached_ids: Int[Array, "replicas slots"],
    cache: PagedCache,
    ids: Int[Array, "batch seq"],
    token_mask: Bool[Array, "batch seq"],
) -> Int[Array, "replicas slots"]:
    """Keep the step's ids in its pages, where the penalties find them."""
    positions = cache.lengths[:, None] + jnp.arange(ids.shape[1])
    slots = jnp.where(token_mask, cache.tables[NO_WINDOW].locate(positions), cache.capacity)

    def write(cached_ids: jax.Array, slots: jax.Array, ids: jax.Array) -> jax.Array:
        return cached_ids.at[slots].set(ids, mode="drop")

    replicas = len(cached_ids)
    return jax.vmap(write)(cached_ids, slots.reshape(replicas, -1), ids.reshape(replicas, -1))


# The head and the sampler


def _sample(
    head: Head,
    hidden: Float[Array, "batch 1 embed"],
    options: PackedOptions,
    allowed: AllowedBits,
    cached_ids: Int[Array, "replicas slots"],
    tables: PageTables,
    *,
    page_size: int,
    max_rows: int,
) -> Sampled:
    """The tokens are padded to `max_rows`, so that a step of any size can read them."""
    sampler, counts = unpack(options)
    layout, logits = head.table.layout, head.padded(hidden)[:, 0]

    def history() -> History:
        return _history(_row_ids(cached_ids, tables, page_size), counts, head.vocab_size)

    def keys() -> jax.Array:
        prompt_keys = fold_in(jax.vmap(jax.random.key)(counts.seed), counts.place)
        return fold_in(prompt_keys, counts.answer_length)

    empty = Sampled.empty(len(logits), head.vocab_size)
    no_beams = empty.beam_scores, empty.top_ids
    is_beam = counts.is_beam[:, None] != 0

    def with_options() -> _Chosen:
        bits = jnp.unpackbits(allowed, axis=1, count=head.vocab_size, bitorder="little")
        is_allowed = (bits != 0) | (counts.is_masked[:, None] == 0)
        scores = head.unpad(logits)
        # As in transformers, a beam's penalties apply to its log-probabilities.
        scores -= jax.lax.cond(
            is_beam.any(),
            lambda: jnp.where(is_beam, jax.nn.logsumexp(scores, axis=1, keepdims=True), 0),
            lambda: jnp.zeros(is_beam.shape),
        )
        scores = sampler.adjust(with_bias(scores, options), history, is_allowed)
        scores = prefer_timestamps(scores, counts.first_timestamp)
        best = jax.lax.cond(
            is_beam.any(),
            lambda: tuple(jax.lax.top_k(scores, empty.top_ids.shape[1])),
            lambda: no_beams,
        )
        return jax.tree.map(layout.constrain, (sampler.choose(scores, head, keys), *best))

    def tempered() -> _Chosen:
        plain = Sampler(temperature=sampler.temperature)
        return layout.constrain(plain.choose(head.unpad(logits), head, keys)), *no_beams

    def likeliest() -> _Chosen:
        return layout.constrain(
            argmax(logits, head)
        ), *no_beams  # with no need to gather the logits

    # A step that is skipped still copies the logits, so the usual cases have branches of their own.
    branches = [likeliest, tempered, with_options]
    tokens, beam_scores, beam_ids = jax.lax.switch(needed_sampler(options), branches)
    forced = counts.forced_id_plus_one.astype(jnp.int32) - 1
    tokens = jnp.where(forced >= 0, forced, tokens)

    assert sampler.temperature is not None
    is_tempered = (counts.tempers_logprobs[:, None] != 0) & (sampler.temperature > 0)
    temperature = jnp.where(is_tempered, sampler.temperature, 1)
    logprobs, top_ids = jax.lax.cond(
        (counts.wanted_logprobs != 0).any(),
        lambda: _logprobs(head.unpad(logits), temperature, tokens, counts, beam_ids),
        lambda: (empty.logprobs, empty.top_ids),
    )
    sampled = Sampled(jnp.pad(tokens, (0, max_rows - len(tokens))), logprobs, top_ids, beam_scores)
    return jax.tree.map(layout.constrain, sampled)


def _row_ids(
    cached_ids: Int[Array, "replicas slots"], tables: PageTables, page_size: int
) -> Int[Array, "batch capacity"]:
    """Each row's text, gathered from its pages. Whatever follows its end is arbitrary."""
    replicas = len(cached_ids)
    ids_by_page = cached_ids.reshape(replicas, -1, page_size)
    pages = tables[:, 0].reshape(replicas, -1)
    return jax.vmap(lambda ids, pages: ids[pages])(ids_by_page, pages).reshape(len(tables), -1)


def _history(ids: Int[Array, "batch capacity"], counts: RowCounts, vocab_size: int) -> History:
    positions = jnp.arange(ids.shape[1])
    prompt_length = counts.prompt_length[:, None]
    in_text = (positions < prompt_length + counts.answer_length[:, None]) & (ids >= 0)
    in_answer = in_text & (positions >= prompt_length)

    @jax.vmap
    def count(ids: jax.Array, is_counted: jax.Array) -> jax.Array:
        return jnp.zeros(vocab_size, jnp.float32).at[ids].add(is_counted, mode="drop")

    return History(is_seen=count(ids, in_text) > 0, answer_counts=count(ids, in_answer))


def _logprobs(
    logits: Scores,
    temperature: jax.Array,
    tokens: Int[Array, " batch"],
    counts: RowCounts,
    beam_ids: Int[Array, "batch top"],
) -> tuple[jax.Array, jax.Array]:
    """The `logprobs` and the `top_ids` of a `Sampled`."""
    highest = logits.max(axis=1, keepdims=True)

    def scaled(some: jax.Array) -> jax.Array:
        return (some - highest) / temperature

    log_sums = jnp.log(jnp.exp(scaled(logits)).sum(axis=1, keepdims=True))
    likeliest = jax.lax.cond(
        (counts.wanted_logprobs > 1).any(),
        lambda: jax.lax.top_k(logits, beam_ids.shape[1])[1],
        lambda: beam_ids,
    )
    top_ids = jnp.where(counts.is_beam[:, None] != 0, beam_ids, likeliest)
    ids = jnp.hstack([tokens[:, None], top_ids])
    return scaled(jnp.take_along_axis(logits, ids, 1, mode="clip")) - log_sums, top_ids


# Multi-step decode


class _Loop(NamedTuple):
    row: Int[Array, ""]  # the next to run
    has_ended: Bool[Array, ""]
    token: Int[Array, " 1"]  # for that row
    pool: Pool
    is_finite: Bool[Array, " batch"]
    sampled: Sampled


def _multi_step(
    model: CausalLM,
    pool: Pool,
    rows: Rows,
    ranks: AdapterRanks | None,
    options: PackedOptions,
    allowed: AllowedBits,
    ending_ids: Int[Array, " ids"],
) -> _Loop:
    """Run each row on the token that the one before it sampled.

    One of `ending_ids` is the last to be run. It can't be skipped, as the host counts it cached.
    """

    def run_row(loop: _Loop) -> _Loop:
        inputs = rows, options, allowed
        row, row_options, row_allowed = jax.tree.map(lambda array: array[loop.row, None], inputs)
        row = row._replace(ids=loop.token[:, None])
        # Or XLA would widen whole weights before the loop, where that fuses with nothing.
        loop_model, _ = jax.lax.optimization_barrier((model, loop.row))
        pool, hidden = _forward(loop_model, loop.pool, row, loop.token, ranks)
        arrays = hidden.last, row_options, row_allowed, pool.ids, row.tables
        sampled = _sample(loop_model.head, *arrays, page_size=pool.spec.page_size, max_rows=1)

        def record(results: jax.Array, result: jax.Array) -> jax.Array:
            return results.at[loop.row].set(result[0])

        return _Loop(
            row=loop.row + 1,
            has_ended=(loop.token == ending_ids).any(),
            token=sampled.tokens,
            pool=pool,
            is_finite=record(loop.is_finite, hidden.is_finite),
            sampled=jax.tree.map(record, loop.sampled, sampled),
        )

    def goes_on(loop: _Loop) -> jax.Array:
        return (loop.row < (rows.ids != PADDING).sum()) & ~loop.has_ended

    first = _Loop(
        row=jnp.array(0),
        has_ended=jnp.array(False),
        token=rows.ids[0],
        pool=pool,
        is_finite=jnp.ones(len(rows.ids), bool),
        sampled=Sampled.empty(len(rows.ids), model.config.vocab_size),
    )
    last = jax.lax.while_loop(goes_on, run_row, first)
    return last._replace(
        pool=last.pool.holding(last.pool.layers, last.pool.ids),
        is_finite=model.layout.constrain(last.is_finite),
        sampled=jax.tree.map(model.layout.constrain, last.sampled),
    )


# Copying a page


def _copy_page(pool: Pool, moves: Int[Array, "replicas windows 2"]) -> Pool:
    """On each replica and for each window, copy the first of two pages to the second."""
    spec = pool.spec

    def copy(window: int, axis_names: tuple[str | None, ...], array: jax.Array) -> jax.Array:
        leading_axes = (slice(None),) * axis_names.index(None)  # those before the slots

        def on_device(array: jax.Array, moves: jax.Array) -> jax.Array:
            # As a gather and a scatter. With slices, XLA's CPU backend copies the whole array.
            source, target = moves[0, spec.windows.index(window), :, None] * spec.page_size
            offsets = jnp.arange(spec.page_size)
            page = array[*leading_axes, source + offsets]
            return array.at[*leading_axes, target + offsets].set(page)

        copy_on_devices = spec.layout.on_each_device(
            on_device, [axis_names, ("batch",)], axis_names
        )
        return copy_on_devices(array, moves)

    layers = []
    for state, entry in zip(spec.layers, pool.layers, strict=True):
        if isinstance(state, TokenStateSpec) and not isinstance(state, SourceStateSpec):
            copy_array = partial(copy, state.window or NO_WINDOW, state.axis_names)
            layers.append(jax.tree.map(copy_array, entry))
        else:
            layers.append(entry)
    return pool.holding(tuple(layers), copy(NO_WINDOW, ("batch", None), pool.ids))
