"""The command `inspect`."""

import json
from argparse import Namespace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmodels.analysis.analyze import analyze
from jaxmodels.analysis.report import Report
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.cli.runtime import choose_dtype, chosen_packing, say, start_devices
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.inference.steps import decode_step, prefill
from jaxmodels.models.decoder import CausalLM


def inspect(args: Namespace) -> None:
    mesh = start_devices(args)
    checkpoint = open_checkpoint(args.model, args.revision)
    batch = args.dp if args.batch_size is None else args.batch_size
    usual = min(128, checkpoint.config.max_position_embeddings)
    length = usual if args.sequence_length is None else args.sequence_length
    require_int("--batch-size", batch, 1)
    require_int("--sequence-length", length, 1)
    dtype = choose_dtype(args, checkpoint, mesh)
    if dtype == "auto" and checkpoint.dtype is None:
        raise JaxModelsError("This config states no dtype, and no weights are read. Pass --dtype.")
    dtype = str(checkpoint.dtype) if dtype == "auto" else dtype
    model = checkpoint.outline(chosen_packing(args), mesh=mesh, dtype=dtype)
    if getattr(checkpoint.config, "adapter_config", {}) is None:
        say("The config names no adapters. Any that the weights hold are left out.")
    ids = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    report = {"forward": _forward, "gradient": _gradient, "decode": _decode}[args.work](model, ids)
    print(json.dumps(report.to_dict()) if args.json else report)


def _forward(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    return analyze(model, ids, wrt=0)


def _gradient(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    def loss(self: Any, input_ids: jax.Array) -> Any:
        """A stand-in that every output feeds."""
        return sum(jnp.square(x).mean(dtype=jnp.float32) for x in jax.tree.leaves(self(input_ids)))

    return analyze(jax.grad(loss), model, ids)


def _decode(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    if not isinstance(model, CausalLM):
        raise JaxModelsError(
            f"A {type(model).__name__} doesn't generate, so it has no decode step."
        )
    batch, capacity = ids.shape

    def start(model: CausalLM) -> Any:
        return prefill(model, jnp.zeros((batch, 1), jnp.int32), model.new_cache(batch, capacity))

    state = jax.jit(start).lower(model).compile().out_info  # with the shardings that it would have
    return analyze(jax.jit(decode_step, donate_argnums=1), model, state)
