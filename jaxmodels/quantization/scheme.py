"""What a quantized weight's codes mean. One description serves our formats and all that we read.

    weight[o, i] = (level(codes[o, i]) - zeros[o, group(i)]) * scales[o, group(i)] * gains[i]

Four-bit codes come two to a byte, the first in the low half. A code of 0 always has level 0.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

# NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, scaled to [-1, 1].
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
NF4_ZERO = 7  # the place of 0 among them, from which our codes count

# For each four-bit type, the level of each code.
_CODEBOOKS = {
    "int4": np.roll(np.arange(-8, 8, dtype=np.float32), -8),
    "nf4": np.roll(NF4_LEVELS, -NF4_ZERO),
    "mxfp4": np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32),
}


@dataclass(frozen=True)
class Activations:
    """How a layer's inputs are rounded before the product.

    Attributes:
        type: "int8" or "fp8".
        group_size: How many inputs of a token share a scale. By default, all.
        static: Whether there is one stored `input_scale` in place of those scales.
        power_of_two: Whether those scales are rounded up to a power of two.
    """

    type: str
    group_size: int | None = None
    static: bool = False
    power_of_two: bool = False


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized.

    Attributes:
        type: "int8", "int4", "nf4", "fp8" for E4M3, or "mxfp4" for E2M1.
        group_size: How many inputs share a scale. By default, all.
        scale_dtype: A floating type, or "uint8" for a power of two's exponent plus 127 (E8M0).
        zero_points: Whether there are `zeros`.
        act_order: Whether groups are scattered, so that `group_index` gives each input's group.
        gains: Whether there are `gains`.
        activations: How the layer's inputs are rounded, if they are.
        block_rows: How many outputs share a scale in files. In memory each has its own.
        repeatable: Whether we rounded it, so that its values would round to the same codes again.
    """

    type: str
    group_size: int | None = None
    scale_dtype: str = "float32"
    zero_points: bool = False
    act_order: bool = False
    gains: bool = False
    activations: Activations | None = None
    block_rows: int = 1
    repeatable: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.type in _CODEBOOKS else 8

    @property
    def code_dtype(self) -> np.dtype:
        return jnp.dtype("float8_e4m3fn" if self.type == "fp8" else "int8")

    @property
    def codebook(self) -> np.ndarray:
        """For four bits, the level of each half of a byte."""
        return _CODEBOOKS[self.type]

    @property
    def has_exponent_scales(self) -> bool:
        return self.scale_dtype == "uint8"

    def group(self, inputs: int) -> int:
        """The size of a group, in a weight with so many inputs. The last may be shorter."""
        return min(self.group_size or inputs, inputs)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group(inputs))

    def bytes_for(self, inputs: int) -> int:
        return -(-inputs * self.bits // 8)


# The Open Compute Project's microscaling format (Rouhani et al., 2023): 4.25 bits a weight.
MXFP4 = Scheme("mxfp4", group_size=32, scale_dtype="uint8")
