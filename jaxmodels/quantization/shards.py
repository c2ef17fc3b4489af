"""Cutting a quantized weight's inputs into a shard for each device, with no change of any value.

A plain weight is cut anywhere. Here a cut may fall inside a byte, or inside a group of inputs that
share a scale, and both devices then need that scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import code_columns, pack, unpack

_BY_GROUP = ("scales", "zeros")


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class InputShards:
    """Each device holds the codes of a span of the inputs, and the scales of their groups.

    Usually those are whole groups, which a reshape finds. Where a cut falls inside a group, or
    groups aren't spans at all, each input has an index into the device's scales. Their last row is
    then zero, for the padding.
    """

    scheme: Scheme
    spans: tuple[Span, ...]  # of the true inputs, for each device
    size: int  # the inputs of each device, padding included

    @classmethod
    def of(
        cls, scheme: Scheme, true_shape: Sequence[int], padded_shape: Sequence[int], devices: int
    ) -> "InputShards":
        """For input axes of these sizes, flattened and then cut evenly."""
        is_real = np.zeros(padded_shape, bool)
        is_real[tuple(map(slice, true_shape))] = True
        is_real = is_real.reshape(devices, -1)
        has_padding_inside = (is_real[:, 1:] > is_real[:, :-1]).any()
        if has_padding_inside:
            raise JaxModelsError(
                "A weight can't be quantized where two of its input axes are split and padded."
            )
        edges = [0, *np.cumsum(is_real.sum(axis=1)).tolist()]
        return cls(scheme, tuple(Span(*pair) for pair in pairwise(edges)), is_real.shape[1])

    @property
    def devices(self) -> int:
        return len(self.spans)

    @property
    def inputs(self) -> int:
        """Of the whole weight, without padding."""
        return self.spans[-1].stop

    @property
    def is_indexed(self) -> bool:
        """Whether each input needs an index to find its scale."""
        scheme = self.scheme
        group = scheme.group(self.inputs)
        spans = [span for span in self.spans if span.length]
        if scheme.act_order:
            return True
        # With a zero point, a code of 0 isn't 0, so padding can't share a group's scale.
        pads_a_group = any(span.length < self.size and span.length % group for span in spans)
        if scheme.zero_points and pads_a_group:
            return True
        if group == self.inputs:
            return False
        ends_inside_a_byte = group * scheme.bits % 8 != 0
        return ends_inside_a_byte or any(span.start % group for span in spans)

    @property
    def groups(self) -> int:
        """The rows of scales on each device."""
        if self.is_indexed:
            return 1 + max(self._groups_in(span).length for span in self.spans)
        return -(-self.size // self._padded_group)

    @property
    def slots(self) -> int:
        """The codes of each output on each device. Products take them a few at a time."""
        if self.is_indexed or self.groups == 1:
            return self.size + -self.size % 8
        return self.groups * self._padded_group

    def length(self, name: str) -> int:
        """Of a device's shard of the named array, along the inputs."""
        if name == "codes":
            return self.scheme.bytes_for(self.slots)
        if name in _BY_GROUP:
            return self.groups
        return 1 if name == "input_scale" else self.slots

    def cut(self, name: str, whole: np.ndarray, device: int) -> np.ndarray:
        """A device's shard of a host array, along its last axis, without padding."""
        span = self.spans[device]
        if name == "input_scale":
            return whole
        if name == "codes":
            return code_columns(whole, self.scheme.bits, span.start, span.stop)
        if name in _BY_GROUP:
            return whole[:, slice(*self._groups_in(span))]
        return whole[span.start : span.stop]

    def group_index(self, whole: np.ndarray | None, device: int) -> np.ndarray:
        """Each slot's row of the device's scales. Under act-order, `whole` has all the inputs'."""
        span = self.spans[device]
        if whole is None:
            groups = np.arange(span.start, span.stop) // self.scheme.group(self.inputs)
            index = groups - self._groups_in(span).start
        else:
            index = whole[span.start : span.stop]
        return np.pad(index, (0, self.slots - len(index)), constant_values=self.groups - 1)

    def join(self, name: str, shards: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `cut`, from every device's padded shard."""
        if name == "input_scale":
            return shards[0]
        if name in _BY_GROUP:
            return self._join_groups(shards)
        if name != "codes" or self.scheme.bits == 8:
            return self._concatenate(shards)
        if any(span.stop % 2 for span in self.spans):
            return pack(self._concatenate([unpack(shard) for shard in shards]))
        return self._concatenate(shards, inputs_per_entry=2)

    def _concatenate(self, shards: Sequence[np.ndarray], inputs_per_entry: int = 1) -> np.ndarray:
        pairs = zip(shards, self.spans, strict=True)
        unpadded = [shard[..., : span.length // inputs_per_entry] for shard, span in pairs]
        return np.concatenate(unpadded, axis=-1)

    def _join_groups(self, shards: Sequence[np.ndarray]) -> np.ndarray:
        whole = np.empty((len(shards[0]), self.scheme.groups(self.inputs)), shards[0].dtype)
        for shard, span in zip(shards, self.spans, strict=True):
            groups = self._groups_in(span)
            whole[:, groups.start : groups.stop] = shard[:, : groups.length]
        return whole

    @property
    def _padded_group(self) -> int:
        """The size of a group. One that has all the inputs takes in the padding too."""
        return self.scheme.group(max(self.inputs, self.size))

    def _groups_in(self, span: Span) -> Span:
        """The groups that these inputs may belong to."""
        if self.scheme.act_order:
            return Span(0, self.scheme.groups(self.inputs))
        if not span.length:
            return Span(0, 0)
        group = self.scheme.group(self.inputs)
        return Span(span.start // group, -(-span.stop // group))
