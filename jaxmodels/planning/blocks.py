"""What a block is made of, read from the modules that it was built with.

A block has any number of attentions, of layers of experts, and of other sublayers: feed-forwards,
convolutions and recurrences. Those others are known only by their projections and by the state that
they declare, so a user's own count too. A width is how many values one device has for each token.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from flax import nnx

from jaxmodels.layers.adapter import Adapter
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.causal_convolution import CausalConvolution
from jaxmodels.layers.experts import Experts
from jaxmodels.layers.latent_attention import LatentAttention
from jaxmodels.layers.mamba2 import Mamba2
from jaxmodels.layers.norms import LayerNorm, RMSNorm
from jaxmodels.layers.state.per_sequence import SequenceState
from jaxmodels.planning.sums import Sums
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import FSDP, Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import Role, find_nodes, named_params

T = TypeVar("T")


class Matrices(NamedTuple):
    """Some weight matrices, as a device multiplies by them: split by tp, and gathered by FSDP."""

    values: int = 0
    trained: int = 0  # how many of the values
    largest: int = 0  # the values in one
    stored_bytes: int = 0


class AttentionSizes(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    chunk: int | None
    has_softcap: bool
    has_dropout: bool  # of its weights, in this workload
    normalizes_heads: bool
    latents: int = 0  # the width of any that its queries, keys and values come from

    @property
    def query_width(self) -> int:
        return self.heads * self.key_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.key_dim

    @property
    def key_value_width(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim)


class ExpertSizes(NamedTuple):
    matrices: Matrices  # of the experts that a device holds. They are among the block's too
    total: int  # how many experts there are on all devices
    top_k: int
    inner_width: int

    @property
    def chosen_fraction(self) -> float:
        return self.top_k / self.total


class SublayerSizes(NamedTuple):
    """A sublayer that projects the stream up, works on the result, and projects that down."""

    up_width: int  # with any gates
    inner_width: int  # of what is projected down
    activation: str
    convolved_width: int
    recurrent_state: int  # the values that its recurrences carry from each token to the next
    chunk_size: int  # how many tokens they take at once
    state_space_heads: int  # if it is a Mamba-2 layer

    @property
    def is_state_space(self) -> bool:
        return self.state_space_heads > 0

    @property
    def is_gated(self) -> bool:
        return self.up_width > self.inner_width


class BlockSizes(NamedTuple):
    """One type of block."""

    layers: int  # how many of this type a device holds
    matrices: Matrices
    attentions: list[AttentionSizes]
    experts: list[ExpertSizes]
    others: list[SublayerSizes]
    adapters: int  # bottlenecks beside those sublayers, whose activations are too small to count
    stream_norms: int  # how many of its norms are as wide as the model
    layer_norms: int  # how many of those also take the mean away
    is_quantized: bool
    sums: Sums

    @property
    def sublayers(self) -> int:
        return len(self.attentions) + len(self.experts) + len(self.others)

    @property
    def sublayer_inputs(self) -> int:
        """Where a block has fewer norms than sublayers, those share a normalized input."""
        return max(1, min(self.sublayers, self.stream_norms))


class BlockReader:
    """Reads the sizes of blocks on one layout. `trainable` has the weights that train."""

    def __init__(self, layout: Layout, trainable: Iterable[nnx.Param], *, has_cache: bool) -> None:
        self.has_cache = has_cache
        self.layout = layout
        self.trainable_ids = {id(param) for param in trainable}

    def block(self, block: nnx.Module, layers: int, sums: Sums) -> BlockSizes:
        attentions, experts = find_nodes(block, Attention), find_nodes(block, Experts)
        return BlockSizes(
            layers=layers,
            matrices=self.matrices(block),
            attentions=[self._attention(attention) for attention in attentions.values()],
            experts=[self._experts(layer) for layer in experts.values()],
            others=self._other_sublayers(block, known=[*attentions, *experts]),
            adapters=len(find_nodes(block, Adapter)),
            stream_norms=count_stream_norms(block, (RMSNorm, LayerNorm))
            - sum(count_stream_norms(attention, RMSNorm) for attention in attentions.values()),
            layer_norms=count_stream_norms(block, LayerNorm),
            is_quantized=bool(find_nodes(block, Quantized)),
            sums=sums,
        )

    def matrices(self, module: nnx.Module) -> Matrices:
        params = [p for p in named_params(module).values() if len(p.declaration.groups) > 1]
        sizes = {id(param): self._width(param.declaration.axes) for param in params}
        return Matrices(
            values=sum(sizes.values()),
            trained=sum(sizes[identity] for identity in sizes.keys() & self.trainable_ids),
            largest=max(sizes.values(), default=0),
            stored_bytes=device_bytes(params) * self.layout.shards(FSDP),
        )

    def _attention(self, attention: Attention) -> AttentionSizes:
        sizes = AttentionSizes(
            heads=self._width([attention.kv_heads, attention.heads]),
            kv_heads=self._width([attention.kv_heads]),
            key_dim=attention.head_dim,
            value_dim=attention.value_dim,
            window=attention.window,
            chunk=attention.chunk,
            has_softcap=bool(attention.softcap),
            has_dropout=bool(self.trainable_ids and attention.dropout.rate),
            normalizes_heads=attention.q_norm is not None,
        )
        if not isinstance(attention, LatentAttention):
            return sizes
        query_rank, latent, rotary, *_ = attention.sizes
        sizes = sizes._replace(latents=(query_rank or 0) + latent)
        if self.has_cache:  # all heads then attend to the latents themselves
            return sizes._replace(kv_heads=1, key_dim=latent + rotary, value_dim=latent)
        return sizes

    def _experts(self, experts: Experts) -> ExpertSizes:
        inner_width = self._width([experts.inner_axis])
        return ExpertSizes(self.matrices(experts), experts.count, experts.top_k, inner_width)

    def _other_sublayers(self, block: nnx.Module, known: Collection[str]) -> list[SublayerSizes]:
        """One for each module that holds projections, outside the modules at the `known` paths."""
        projections = defaultdict(list)
        for path, param in _outside(named_params(block), known).items():
            if param.declaration.role is Role.PROJECTION:
                holder = ".".join(path.split(".")[:-2])  # of the layer that has this weight
                projections[holder].append(param)
        modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(block)}
        return [self._sublayer(modules[path], weights) for path, weights in projections.items()]

    def _sublayer(self, module: nnx.Module, weights: Sequence[nnx.Param]) -> SublayerSizes:
        up_width = inner_width = 0
        for weight in weights:
            outputs, inputs = weight.declaration.groups[0], weight.declaration.groups[-1]
            if _is_stream(inputs):
                up_width += self._width(outputs)
            elif _is_stream(outputs):
                inner_width += self._width(inputs)
        convolutions = find_nodes(module, CausalConvolution)
        recurrences = _outside(find_nodes(module, SequenceState), convolutions)
        channels = [layer.weight.declaration.groups[0] for layer in convolutions.values()]
        activation = getattr(module, "activation", "")
        chunk_size = max((state.chunk_size for state in recurrences.values()), default=1)
        heads = self._width(module.A_log.declaration.axes) if isinstance(module, Mamba2) else 0
        return SublayerSizes(
            up_width=up_width,
            inner_width=inner_width,
            activation=activation if isinstance(activation, str) else "",
            convolved_width=sum(map(self._width, channels)),
            recurrent_state=sum(self._width(state.axes) for state in recurrences.values()),
            chunk_size=chunk_size,
            state_space_heads=heads,
        )

    def _width(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.layout.shard_size, axes))


def count_stream_norms(module: nnx.Module, kind: type | tuple[type, ...]) -> int:
    return sum(norm.weight.axes == ("embed",) for norm in find_nodes(module, kind).values())


def _outside(nodes: Mapping[str, T], module_paths: Iterable[str]) -> dict[str, T]:
    prefixes = tuple(f"{path}." for path in module_paths)
    return {path: node for path, node in nodes.items() if not path.startswith(prefixes)}


def _is_stream(axes: Sequence[Axis]) -> bool:
    return [axis.name for axis in axes] == ["embed"]
