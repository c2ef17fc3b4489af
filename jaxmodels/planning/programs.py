"""The programs that generation and training run, with abstract arguments to compile them for.

Plans compile them for absent hardware, and tests read their collectives and their memory.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import optax
from jaxtyping import PyTree

from jaxmodels.engine import steps
from jaxmodels.engine.budget import pool_specs
from jaxmodels.engine.programs import abstract_rows, compiled_programs
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.platform import PREFILL_CHUNK
from jaxmodels.layers.state.cache import Cache, abstract_entries
from jaxmodels.layers.state.paged import PoolSpec
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, Seq2SeqLM, call_on_ids
from jaxmodels.modeling.tasks import SequenceClassification, task_of
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.training.state import abstract_state
from jaxmodels.training.step import compiled_step, step_arguments


class Program(NamedTuple):
    """To read more than its memory, call `jm.analyze(program.function, *program.args)`."""

    function: jax.stages.Wrapped  # jitted, with its donations
    args: tuple[PyTree, ...]

    def compiled_bytes(self) -> int:
        """What each device holds at the peak, by the compiler's own plan."""
        memory = self.function.lower(*self.args).compile().memory_analysis()
        assert memory is not None
        # The compiler drops a weight that the program doesn't use, but the device still holds it.
        arrays = [leaf for leaf in jax.tree.leaves(self.args) if hasattr(leaf, "dtype")]
        arguments = max(memory.argument_size_in_bytes, device_bytes(arrays))
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return arguments + outputs + memory.temp_size_in_bytes


def token_ids(model: Model, rows: int, length: int) -> jax.ShapeDtypeStruct:
    return _by_row(model, (rows, length))


def prefill(model: CausalLM, rows: int, length: int) -> Program:
    """`jm.prefill`, of a whole prompt at once."""
    args = model, token_ids(model, rows, length), _cache(model, rows, length)
    return Program(jax.jit(steps.prefill, donate_argnums=2), args)


def chunked_prefill(model: CausalLM, rows: int, length: int) -> Program:
    """An engine's largest prefill, in a cache that has room for `rows` of this `length`.

    For an encoder-decoder, that is the run of its encoder.
    """
    sequences = -(-rows // model.layout.shards("batch"))
    if isinstance(model, Seq2SeqLM):
        _, (weights, pool, step, _, ranks) = decode = engine_step(model, (1, 1), sequences, length)
        source = model.abstract_source(model.layout.shards("batch"), length)
        spec = _pool_spec(model, sequences, length)
        encode = compiled_programs(jax.tree.structure(model), None, spec, len(step.ids)).encode
        return decode._replace(function=encode, args=(weights, pool, step, ranks, source))
    return engine_step(model, (1, prefill_chunk(sequences, length)), sequences, length)


def engine_step(
    model: CausalLM, shape: tuple[int, int], sequences: int, length: int, *, int8: bool = False
) -> Program:
    """Its blocks, where each replica has a step of `shape` and room for `sequences` of `length`."""
    rows_on_a_replica, tokens = shape
    rows = model.layout.shards("batch") * rows_on_a_replica
    pool = _pool_spec(model, sequences, length, int8=int8)
    weights, structure = jax.tree.flatten(model)
    step = abstract_rows(pool, rows, tokens)
    previous_tokens = jax.ShapeDtypeStruct((rows,), "int32", sharding=model.layout.sharding())
    arguments = weights, jax.tree.leaves(pool.abstract()), step, previous_tokens, None
    return Program(compiled_programs(structure, None, pool, rows).forward, arguments)


def _pool_spec(model: CausalLM, sequences: int, length: int, *, int8: bool = False) -> PoolSpec:
    page_size = platform_of(model.layout).page_size
    pages_of_a_row = -(-length // page_size)
    source_length = model.source_length(length) if isinstance(model, Seq2SeqLM) else 0
    source_pages = sequences * -(-source_length // page_size)
    (pool,) = pool_specs(
        [model], sequences * pages_of_a_row, sequences, int8=int8, source_pages=source_pages
    )
    return replace(pool, table_width=pages_of_a_row)


def prefill_chunk(rows: int, length: int) -> int:
    """How many tokens of its prompts an accelerator runs at once."""
    return min(rows * length, PREFILL_CHUNK)


def decode_step(model: CausalLM, rows: int, capacity: int) -> Program:
    """`jm.decode_step`, on a cache of this `capacity`."""
    cache = _cache(model, rows, capacity)
    state = jax.eval_shape(steps.prefill, model, token_ids(model, rows, 1), cache)
    state = _split_by_rows(model, state).replace(cache=cache)
    return Program(jax.jit(steps.decode_step, donate_argnums=1), (model, state))


def forward_pass(model: Model, rows: int, length: int) -> Program:
    """Up to the last hidden states, for a model that doesn't generate."""

    def hidden_states(model: Model, ids: jax.Array) -> jax.Array:
        return call_on_ids(getattr(model, "base_model", model), ids).last_hidden_state

    return Program(jax.jit(hidden_states), (model, token_ids(model, rows, length)))


def train_step(
    model: Model,
    rows: int,
    length: int,
    *,
    train: str = "all",
    accumulate: int = 1,
    rematerialize: bool = False,
    optimizer: optax.GradientTransformation | None = None,
) -> Program:
    """`jm.train_step`. By default, with AdamW."""
    state = abstract_state(model, optimizer, train=train, rematerialize=rematerialize)
    task, ids = task_of(model), token_ids(model, rows, length)
    source = model.abstract_source(rows, length) if isinstance(model, EncoderDecoder) else ids
    batch = {model.main_input_name: _split_by_rows(model, source)} | dict.fromkeys(
        task.labels, _by_row(model, (rows,))
    )
    if "labels" in batch and not isinstance(task, SequenceClassification):
        batch["labels"] = ids  # one for each token
    return Program(compiled_step, step_arguments(state, batch, accumulate))


def _by_row(model: Model, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32", sharding=model.layout.fitting(shape, "batch"))


def _cache(model: CausalLM, rows: int, capacity: int) -> Cache:
    cache = _split_by_rows(model, jax.eval_shape(lambda: model.new_cache(rows, capacity)))
    layers = abstract_entries(model.layout, cache.specs, rows, capacity, model.dtype)
    return cache.replace(layers=layers)


def _split_by_rows(model: Model, tree: PyTree) -> PyTree:
    """Abstract arrays, split by their rows."""

    def place(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        names = ["batch"] if array.ndim else []
        return array.update(sharding=model.layout.fitting(array.shape, *names))

    return jax.tree.map(place, tree)
