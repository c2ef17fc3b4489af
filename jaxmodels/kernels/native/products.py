"""The native matrix products as JAX functions. Each is for one device, and sums in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.exactness import may_round_activations
from jaxmodels.kernels.native.handlers import ABSENT, call_handler
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import pad_to

MatrixNumbers = Int[Array, " rows"] | np.ndarray

_BLOCK = 32  # inputs that share a scale
_SMALLEST_ROUNDED = 2**16  # weights. For fewer, rounding would gain no time


def can_multiply(weight: jax.Array | Quantized) -> bool:
    """Groups must be runs of inputs, which they are unless act-order or a mesh cuts them."""
    return not isinstance(weight, Quantized) or "group_index" not in weight.by_input


def _rounds_activations(instruction_set: str, weight: Quantized) -> bool:
    """Whether `matmul` rounds the rows to 8 bits in blocks, and so multiplies integers."""
    if weight.size < _SMALLEST_ROUNDED:
        return False
    scheme, shards = weight.scheme, weight.shards
    has_integers = scheme.type in ("int8", "int4") and instruction_set != "portable"
    has_whole_blocks = shards.slots // shards.groups % _BLOCK == 0
    # A format that rounds activations itself keeps its own numbers.
    is_wanted = scheme.activations is None and may_round_activations()
    return has_integers and has_whole_blocks and is_wanted


def library_for(instruction_set: str, weight: jax.Array | Quantized) -> str:
    """The one that `matmul` calls."""
    if not isinstance(weight, Quantized):
        return "matmul"
    return "rounded_matmul" if _rounds_activations(instruction_set, weight) else "quantized_matmul"


def matmul(
    instruction_set: str, rows: Rows, weight: jax.Array | Quantized, numbers: MatrixNumbers = ABSENT
) -> Float[Array, "rows out"]:
    """With `numbers`, the weight has a leading axis from which each row takes its own matrix.

    A row whose number is outside that axis gives zeros.
    """
    if isinstance(weight, Quantized):
        return _quantized_matmul(instruction_set, rows, weight, numbers)
    matrix = weight.astype(rows.dtype)
    if not _multiplies_in_bfloat16(instruction_set, rows):
        rows = rows.astype(jnp.float32)
    shape = len(rows), matrix.shape[-2]
    arrays = rows, numbers, matrix
    return call_handler("matmul", instruction_set, arrays, result_shapes=[shape])[0]


def _quantized_matmul(
    instruction_set: str, rows: Rows, weight: Quantized, numbers: MatrixNumbers
) -> Float[Array, "rows out"]:
    inputs = weight.shards.slots
    x = pad_to(rows.astype(jnp.float32), [len(rows), inputs])
    gains = weight.by_input.get("gains")
    if gains is not None:
        x *= gains.take(numbers, axis=0, mode="clip") if len(numbers) else gains
    library = library_for(instruction_set, weight)
    takes_floats = library == "quantized_matmul"
    if takes_floats and _multiplies_in_bfloat16(instruction_set, rows) and inputs % 2 == 0:
        x = x.astype(rows.dtype)  # they go in pairs

    stored = [weight.by_output.get(name, ABSENT) for name in ("codes", "scales", "zeros")]
    (product,) = call_handler(
        library,
        instruction_set,
        [x, numbers, *stored],
        result_shapes=[(len(rows), weight.codes.shape[-1])],
        codebook=weight.scheme.codebook if weight.scheme.bits == 4 else np.zeros(0, np.float32),
    )
    return product


def _multiplies_in_bfloat16(instruction_set: str, rows: Rows) -> bool:
    return instruction_set == "avx512_bf16" and rows.dtype == jnp.bfloat16
