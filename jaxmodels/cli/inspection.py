"""The command `inspect`."""

import json
from argparse import Namespace
from typing import Any

import jax
import jax.numpy as jnp

import jaxmodels as jm
from jaxmodels.analysis.experts import require_experts
from jaxmodels.analysis.report import Report
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.cli.loading import Loader, choose_dtype, model_loader, model_tokenizer
from jaxmodels.cli.runtime import say, start_devices
from jaxmodels.errors import JaxModelsError, require_int, require_utf8
from jaxmodels.modeling.decoder import context_length


def inspect(args: Namespace) -> None:
    load = model_loader(args, start_devices(args))
    outline = load(abstract=True)
    report = (_analysis if args.experts is None else _expert_load)(args, load, outline)
    print(json.dumps(report.to_dict()) if args.json else report)


def _analysis(args: Namespace, load: Loader, outline: Any) -> Report:
    batch = outline.layout.shards("batch") if args.batch_size is None else args.batch_size
    usual = min(128, context_length(outline))
    length = usual if args.sequence_length is None else args.sequence_length
    require_int("--batch-size", batch, 1)
    require_int("--sequence-length", length, 1)
    dtype = choose_dtype(args, outline)
    if dtype == "auto" and open_checkpoint(args.model, args.revision).dtype is None:
        raise JaxModelsError("This config states no dtype, and no weights are read. Pass --dtype.")
    model = load(dtype=dtype, abstract=True)
    if getattr(model.config, "adapter_config", {}) is None:
        say("The config names no adapters. Any that the weights hold are left out.")
    ids = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    return {"forward": _forward, "gradient": _gradient, "decode": _decode}[args.work](model, ids)


def _expert_load(args: Namespace, load: Loader, outline: Any) -> Any:
    require_experts(outline)
    if args.work != "forward" or (args.batch_size, args.sequence_length) != (None, None):
        raise JaxModelsError(
            "--experts runs its text once. Leave out --work, --batch-size and --sequence-length."
        )
    require_utf8("--experts", args.experts)
    if not 0 < len(ids := model_tokenizer(args).encode(args.experts)) <= context_length(outline):
        raise JaxModelsError(
            f"--experts needs a text of 1 to {context_length(outline)} tokens, not {len(ids)}."
        )
    return jm.expert_load(load(dtype=choose_dtype(args, outline)), jnp.array([ids]))


def _forward(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    return jm.analyze(model, ids, wrt=0)


def _gradient(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    def loss(self: Any, input_ids: jax.Array) -> Any:
        """A stand-in that every output feeds."""
        return sum(jnp.square(x).mean(dtype=jnp.float32) for x in jax.tree.leaves(self(input_ids)))

    return jm.analyze(jax.grad(loss), model, ids)


def _decode(model: Any, ids: jax.ShapeDtypeStruct) -> Report:
    if not isinstance(model, jm.CausalLM):
        raise JaxModelsError(
            f"A {type(model).__name__} doesn't generate, so it has no decode step."
        )
    batch, capacity = ids.shape

    def start(model: jm.CausalLM) -> Any:
        return jm.prefill(model, jnp.zeros((batch, 1), jnp.int32), model.new_cache(batch, capacity))

    state = jax.jit(start).lower(model).compile().out_info  # with the shardings that it would have
    return jm.analyze(jax.jit(jm.decode_step, donate_argnums=1), model, state)
