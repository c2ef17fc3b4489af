"""The command `inspect`: `jm.analyze` of a model's usual programs, or its `jm.expert_load`."""

from argparse import Namespace

import jax
import jax.numpy as jnp

import jaxmodels as jm
from jaxmodels.analysis.experts import require_experts
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.cli.loading import ModelLoader
from jaxmodels.cli.output import Report, print_report, say
from jaxmodels.errors import JaxModelsError, require_int, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, blank_source, call_on_ids

_DEFAULT_LENGTH = 128


def inspect(args: Namespace) -> None:
    loader = ModelLoader(args)
    report = _analysis(args, loader) if args.experts is None else _expert_load(args, loader)
    print_report(args, report)


def _analysis(args: Namespace, loader: ModelLoader) -> Report:
    input_ids = _abstract_input(args, loader.abstract_model)
    if loader.dtype == "auto" and open_checkpoint(args.model, args.revision).dtype is None:
        raise JaxModelsError("This config states no dtype, and no weights are read. Pass --dtype.")
    model = loader.load_with(args.model, dtype=loader.dtype, abstract=True)
    if getattr(model.config, "adapter_config", {}) is None:
        say("The config names no adapters. Any that the weights hold are left out.")
    if args.work == "gradient":
        return _analyze_gradient(model, input_ids)
    if args.work == "decode":
        return _analyze_decode_step(model, input_ids)
    if isinstance(model, EncoderDecoder):
        return jm.analyze(model, model.abstract_source(*input_ids.shape), None, input_ids, wrt=0)
    return jm.analyze(model, input_ids, wrt=0)


def _abstract_input(args: Namespace, model: Model) -> jax.ShapeDtypeStruct:
    batch_size = args.batch_size
    if batch_size is None:
        batch_size = model.layout.shards("batch")
    length = args.sequence_length
    if length is None:
        length = min(_DEFAULT_LENGTH, context_length(model))
    require_int("--batch-size", batch_size, 1)
    require_int("--sequence-length", length, 1)
    return jax.ShapeDtypeStruct((batch_size, length), jnp.int32)


def _analyze_gradient(model: Model, input_ids: jax.ShapeDtypeStruct) -> Report:
    # The report names weights after this argument, and `self` matches a forward pass's names.
    def loss(self: Model, input_ids: jax.Array) -> jax.Array:
        """A stand-in that every output feeds."""
        outputs = jax.tree.leaves(call_on_ids(self, input_ids))
        first, *others = (jnp.square(output).mean(dtype=jnp.float32) for output in outputs)
        return sum(others, start=first)

    return jm.analyze(jax.grad(loss), model, input_ids)


def _analyze_decode_step(model: Model, input_ids: jax.ShapeDtypeStruct) -> Report:
    if not isinstance(model, jm.CausalLM):
        raise JaxModelsError(
            f"A {type(model).__name__} doesn't generate, so it has no decode step."
        )
    batch_size, capacity = input_ids.shape

    def prefill(model: jm.CausalLM) -> object:
        prompts = blank_source(
            model, batch_size, capacity if isinstance(model, EncoderDecoder) else 1
        )
        return jm.prefill(model, prompts, model.new_cache(batch_size, capacity))

    # Compiling gives the state's shapes with the shardings that it would have.
    state = jax.jit(prefill).lower(model).compile().out_info
    return jm.analyze(jax.jit(jm.decode_step, donate_argnums=1), model, state)


def _expert_load(args: Namespace, loader: ModelLoader) -> Report:
    require_experts(loader.abstract_model)
    if args.work != "forward" or args.batch_size is not None or args.sequence_length is not None:
        raise JaxModelsError(
            "--experts runs its text once. Leave out --work, --batch-size and --sequence-length."
        )
    require_utf8("--experts", args.experts)
    ids = loader.tokenizer.encode(args.experts)
    limit = context_length(loader.abstract_model)
    if not 0 < len(ids) <= limit:
        raise JaxModelsError(f"--experts needs a text of 1 to {limit} tokens, not {len(ids)}.")
    return jm.expert_load(loader.load(), jnp.array([ids]))
