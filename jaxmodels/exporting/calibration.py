"""Quantizing a language model to four bits, a block at a time, with samples running through it.

Each block is read, run, rounded and put aside on disk. Beside the samples run some *trials*: in
each, one kind of projection is rounded in every block so far, and the others are exact. How far a
trial's predictions end up from the model's says what 8 bits would buy for that kind. All layers
get the same choice, so that `pp` and `scan_layers` can stack them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.exporting.recording import Batch, record, through
from jaxmodels.exporting.samples import Samples
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.decoder import first_block_inputs
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.progress import progress_bar
from jaxmodels.quantization.calibrated import InputMoments, calibrated
from jaxmodels.quantization.quantize import Schemes, quantized_tensors, schemes_in
from jaxmodels.quantization.rounding import INT8
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.memory import free_memory
from jaxmodels.sharding.parameters import find_nodes, map_nodes, named_params
from jaxmodels.sharding.tensors import Tensor, fill, named_parts

_SPARE_BYTES = 0.1  # what 8 bits may add to the quantized weights' size, as a share of it


def calibrated_tensors(
    model: CausalLM,
    tensors: Mapping[str, Tensor],
    schemes: Schemes,
    samples: Samples,
    scratch: Path,
    progress: bool,
) -> dict[str, Tensor]:
    """As `quantized_tensors`, for an abstract model. The codes are read from `scratch`."""
    in_float32 = build_abstract(type(model), model.config)
    stack = in_float32.model.layers
    (stack_path,) = (path for path, s in find_nodes(in_float32, BlockStack).items() if s is stack)
    ends = fill(map_nodes(lambda _, s: BlockList([], s.layout), in_float32, BlockStack), tensors)
    batches = [_embedded(ends, ids) for ids in samples]
    # A kind of projection goes by its weight's path within a block.
    trials: dict[str, Batch] = {}
    names_by_kind: dict[str, list[str]] = defaultdict(list)
    result = dict(tensors)

    def calibrate_block(layer: int, abstract: nnx.Module) -> None:
        prefix = f"{stack_path}.{layer}."
        block, exact = _filled(abstract, prefix, tensors), batches[0]
        params = named_params(abstract)
        rounded_by_kind: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (kind, index), moments in record(block, layer, batches):
            parts = named_parts(prefix + kind, params[kind])
            fused = {name: tensors[name] for name, part in parts.items() if part.index == index}
            rounded_by_kind[kind] |= _rounded(fused, schemes[next(iter(fused))], moments, scratch)

        for kind in trials.keys() | rounded_by_kind.keys():
            names = named_parts(prefix + kind, params[kind]) if kind in rounded_by_kind else {}
            rounded = rounded_by_kind.get(kind, {})
            changed = _filled(block, prefix, {name: tensors[name] for name in names} | rounded)
            trials[kind] = through(changed, np.int32(layer), trials.get(kind, exact))
            jax.block_until_ready(trials[kind])
            del changed  # before the next is made
            names_by_kind[kind] += names
            result.update(rounded)

    blocks = stack.single_blocks
    with progress_bar("Calibrating", len(blocks), progress, " layers") as bar:
        for layer, abstract in enumerate(blocks):
            calibrate_block(layer, abstract)
            bar.update()

    harms = {kind: float(_divergence(ends, batches[0].x, own.x)) for kind, own in trials.items()}
    kinds = _worth_eight_bits(harms, names_by_kind, tensors, schemes)
    in_eight_bits = {name: INT8 for kind in kinds for name in names_by_kind[kind]}
    result |= {name: tensors[name] for name in in_eight_bits}
    result |= {name: result[name].astype(model.dtype) for name in schemes_in(result)}
    return quantized_tensors(model, result, {**schemes, **in_eight_bits})


def require_room_for_a_block(model: CausalLM) -> None:
    """For an abstract model, which runs on the default device."""
    blocks = model.model.layers.single_blocks
    sizes = [[param.size for param in named_params(block).values()] for block in blocks]
    needed = 4 * max(sum(own) + max(own) for own in sizes)  # a trial has a weight of its own
    layout = model.layout
    room = free_memory(jax.local_devices()[:1], shared=platform_of(layout).shares_host_memory)
    if needed > room:
        raise JaxModelsError(
            f"Calibrating holds a block in float32, which needs {byte_size(needed)}, and there is "
            f"room for {byte_size(int(room))}. To only round the weights, pass --no-calibration.",
            python_advice="That is calibration=False.",
        )


@jax.jit
def _embedded(ends: CausalLM, ids: jax.Array) -> Batch:
    return Batch(*first_block_inputs(ends.model, Inputs(ids, None, None, None)))


def _filled(block: nnx.Module, prefix: str, tensors: Mapping[str, Tensor]) -> nnx.Module:
    own = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
    return fill(block, own, cast=lambda path: True)


def _rounded(
    fused: Mapping[str, Tensor], scheme: Scheme, moments: InputMoments, scratch: Path
) -> dict[str, Tensor]:
    if not np.isfinite(moments.products).all():
        raise JaxModelsError(
            f"On the calibration text, the inputs of {next(iter(fused))} aren't finite. Check the "
            "model with jm.verify."
        )
    matrices = [np.asarray(x.read(), np.float32).reshape(x.shape) for x in fused.values()]
    by_output, by_input = calibrated(matrices, scheme, moments)
    result: dict[str, Tensor] = {}
    for (name, tensor), arrays in zip(fused.items(), by_output, strict=True):
        file = scratch / f"{name}.npz"
        np.savez(file, codes=arrays["codes"], scales=arrays["scales"].view(np.uint16))
        read = partial(_read_codes, file)
        result[name] = QuantizedTensor.of(tensor.shape, scheme, read, by_input.copy)
    return result


def _read_codes(file: Path) -> Arrays:
    with np.load(file) as arrays:
        return {"codes": arrays["codes"], "scales": arrays["scales"].view(jnp.bfloat16)}


@jax.jit
def _divergence(ends: CausalLM, exact: Hidden, rounded: Hidden) -> jax.Array:
    """Kullback and Leibler's, between the predictions from two results of the last block."""

    def of_row(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        p, q = (jax.nn.log_softmax(ends.head(ends.model.norm(x[None]))) for x in pair)
        return (jnp.exp(p) * (p - q)).sum(axis=-1).mean()

    return jax.lax.map(of_row, (exact, rounded)).mean()


def _worth_eight_bits(
    harms: Mapping[str, float],
    names_by_kind: Mapping[str, list[str]],
    tensors: Mapping[str, Tensor],
    schemes: Schemes,
) -> set[str]:
    """The kinds whose rounding does most harm for their size, as far as the spare bytes go."""
    costs = Counter[str]()
    for kind, names in names_by_kind.items():
        for name in names:
            costs[kind] += _bytes(tensors[name], INT8) - _bytes(tensors[name], schemes[name])
    spare = _SPARE_BYTES * sum(_bytes(tensors[name], scheme) for name, scheme in schemes.items())
    usual_harm = sum(harms.values()) / max(costs.total(), 1)

    widened = set()
    for kind in sorted(harms, key=lambda kind: (-harms[kind] / max(costs[kind], 1), kind)):
        if costs[kind] <= spare and harms[kind] > usual_harm * costs[kind]:
            widened.add(kind)
            spare -= costs[kind]
    return widened


def _bytes(tensor: Tensor, scheme: Scheme) -> int:
    *outputs, inputs = tensor.shape
    scales = scheme.groups(inputs) * jnp.dtype(scheme.scale_dtype).itemsize
    return math.prod(outputs) * (scheme.bytes_for(inputs) + scales)
