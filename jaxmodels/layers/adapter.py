"""Adapters (Houlsby et al., 2019; He et al., 2022): small bottlenecks around a frozen sublayer."""

from dataclasses import dataclass, replace

import jax
from flax import nnx

from jaxmodels.errors import is_int, unknown
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

_TYPES = ("normal", "parallel", "scaled_parallel")


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """One adapter's options, under MAGMA's names."""

    adapter_type: str = "normal"
    downsample_factor: int = 4
    add_layernorm: bool = False

    def problems(self, width: int) -> list[str]:
        problems = []
        if self.adapter_type not in _TYPES:
            problems.append(unknown("adapter_type", self.adapter_type, _TYPES))
        factor = self.downsample_factor
        if not is_int(factor, 1) or factor > width:
            problems.append(
                f"downsample_factor must be a whole number, 1 to {width}, not {factor!r}"
            )
        if not isinstance(self.add_layernorm, bool):
            problems.append(f"add_layernorm must be true or false, not {self.add_layernorm!r}")
        return problems


class Adapter(nnx.Module):
    """Adds A = up(relu(down(norm))) to a sublayer f.

    normal: f(x) + A(f(x)). parallel: f(x) + A(x). scaled_parallel: f(x) + scale * A(x).
    """

    def __init__(self, make: Builder, width: int, config: AdapterConfig) -> None:
        # Tiny weights, so that a new adapter changes almost nothing.
        make = replace(make, stddev=1e-3, clip=2, role=Role.ADAPTER)
        embed = Axis("embed", width)
        bottleneck = Axis("mlp", width // config.downsample_factor)
        self.norm = LayerNorm(make, embed, 1e-5) if config.add_layernorm else None
        self.down = Linear(make, [embed], [bottleneck], bias=True)
        self.up = Linear(make, [bottleneck], [embed], bias=True)
        self.down.bias = make.normal([bottleneck])
        self.up.bias = make.normal([embed])
        is_scaled = config.adapter_type == "scaled_parallel"
        self.scale = make.constant(1, [Axis("channel", 1)]) if is_scaled else None
        self.is_parallel = config.adapter_type != "normal"

    @jax.named_scope("adapter")
    def __call__(self, x: Hidden, output: PartialSum) -> PartialSum:
        """Adapt the `output` that the sublayer made of `x`."""
        if not self.is_parallel:
            total = output.total()
            return self._bottleneck(total) + total
        change = self._bottleneck(x)
        if self.scale is not None:
            change = change * self.scale[...]
        return output + change

    def _bottleneck(self, x: Hidden) -> PartialSum:
        if self.norm is not None:
            x = self.norm(x)
        return self.up.partial(jax.nn.relu(self.down(x)))
