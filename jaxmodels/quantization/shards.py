"""Cutting a quantized weight's inputs into a share for each device, with no change of any value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import code_columns, pack, unpack


@dataclass(frozen=True)
class Shares:
    """Each device holds the codes of a span of the inputs, and the scales of their groups.

    Usually those are whole groups, which a reshape finds. Where a cut falls inside a group, or
    groups aren't spans at all, each input has an index into the device's scales. Their last row is
    then zero, for the padding.
    """

    scheme: Scheme
    spans: tuple[tuple[int, int], ...]  # of the true inputs
    size: int  # the inputs of each device, padding included

    @classmethod
    def of(
        cls, scheme: Scheme, true: Sequence[int], padded: Sequence[int], devices: int
    ) -> "Shares":
        is_real = np.zeros(padded, bool)
        is_real[tuple(map(slice, true))] = True
        is_real = is_real.reshape(devices, -1)
        if (is_real[:, 1:] > is_real[:, :-1]).any():
            raise JaxModelsError(
                "A weight can't be quantized where two of its input axes are split and padded."
            )
        stops = np.cumsum(is_real.sum(axis=1)).tolist()
        return cls(scheme, tuple(zip([0, *stops], stops, strict=False)), is_real.shape[1])

    @property
    def inputs(self) -> int:
        return self.spans[-1][1]

    @property
    def is_indexed(self) -> bool:
        scheme, group = self.scheme, self.scheme.group(self.inputs)
        used = [(start, stop) for start, stop in self.spans if start < stop]
        # With a zero point, a code of 0 isn't 0, so padding can't share a group's scale.
        if scheme.zero_points and any(b - a < self.size and (b - a) % group for a, b in used):
            return True
        if group == self.inputs:
            return scheme.act_order
        return bool(scheme.act_order or group * scheme.bits % 8 or any(a % group for a, _ in used))

    @property
    def groups(self) -> int:
        """The rows of scales on each device."""
        if self.is_indexed:
            return 1 + max(stop - start for start, stop in map(self._group_span, self.spans))
        return -(-self.size // self.scheme.group(max(self.inputs, self.size)))

    @property
    def slots(self) -> int:
        """The codes of each output on each device. Products take them a few at a time."""
        if self.is_indexed or self.groups == 1:
            return self.size + -self.size % 8
        return self.groups * self.scheme.group(max(self.inputs, self.size))

    def length(self, name: str) -> int:
        """Of a device's part of the named array, along the inputs."""
        if name == "codes":
            return self.scheme.bytes_for(self.slots)
        return {"scales": self.groups, "zeros": self.groups, "input_scale": 1}.get(name, self.slots)

    def cut(self, name: str, whole: np.ndarray, device: int) -> np.ndarray:
        """A device's part of a host array, along its last axis, without padding."""
        start, stop = span = self.spans[device]
        if name == "input_scale":
            return whole
        if name == "codes":
            return code_columns(whole, self.scheme.bits, start, stop)
        if name in ("scales", "zeros"):
            return whole[:, slice(*self._group_span(span))]
        return whole[start:stop]

    def group_index(self, whole: np.ndarray | None, device: int) -> np.ndarray:
        """Each slot's row of the device's scales. Under act-order, `whole` has all the inputs'."""
        start, stop = span = self.spans[device]
        in_order = np.arange(start, stop) // self.scheme.group(self.inputs)
        own = in_order - self._group_span(span)[0] if whole is None else whole[start:stop]
        return np.pad(own, (0, self.slots - len(own)), constant_values=self.groups - 1)

    def join(self, name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `cut`, from every device's padded part."""
        pairs = list(zip(parts, self.spans, strict=True))
        if name == "input_scale":
            return parts[0]
        if name in ("scales", "zeros"):
            whole = np.empty((len(parts[0]), self.scheme.groups(self.inputs)), parts[0].dtype)
            for part, span in pairs:
                start, stop = self._group_span(span)
                whole[:, start:stop] = part[:, : stop - start]
            return whole
        if name != "codes" or self.scheme.bits == 8:
            return np.concatenate([part[..., : b - a] for part, (a, b) in pairs], -1)
        if any(stop % 2 for _, stop in self.spans):
            return pack(np.concatenate([unpack(part)[:, : b - a] for part, (a, b) in pairs], -1))
        return np.concatenate([part[:, : (b - a) // 2] for part, (a, b) in pairs], -1)

    def _group_span(self, span: tuple[int, int]) -> tuple[int, int]:
        (start, stop), group = span, self.scheme.group(self.inputs)
        if self.scheme.act_order:
            return 0, self.scheme.groups(self.inputs)
        return (start // group, -(-stop // group)) if start < stop else (0, 0)
