"""The sizes that one device works with, from which memory, traffic and speed are estimated."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.experts import MixtureOfExperts
from jaxmodels.layers.feed_forward import FeedForward, GatedFeedForward
from jaxmodels.layers.norms import LayerNorm, RMSNorm
from jaxmodels.layers.stack.microbatches import chunk_count, microbatch_count
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.sizing import LayerSample
from jaxmodels.planning.programs import prefill_chunk
from jaxmodels.planning.workload import Workload
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import Role, find_nodes, named_params
from jaxmodels.training.trainable import split_trainable


class Matrices(NamedTuple):
    """Some weight matrices, as a device multiplies by them: split by tp, and gathered by FSDP."""

    values: int = 0
    trained: int = 0  # how many of the values
    largest: int = 0  # the values in one
    stored_bytes: int = 0


class ExpertSizes(NamedTuple):
    """A block's experts."""

    matrices: Matrices  # of those that a device holds. They are among the block's too
    number: int  # on all devices
    top_k: int
    inner_width: int

    @property
    def chosen_share(self) -> float:
        return self.top_k / self.number


class BlockSizes(NamedTuple):
    """One type of block. A width is how many values a device has for each token."""

    layers: int  # of this type, that a device holds
    matrices: Matrices
    heads: int
    head_dim: int
    window: int | None
    has_softcap: bool
    has_dropout: bool  # of attention's weights, in this workload
    normalizes_heads: bool
    stream_norms: int  # how many norms are as wide as the model
    activation: str
    key_width: int
    inner_width: int  # of the feed-forward
    up_width: int  # the same, with its gate
    is_quantized: bool
    experts: ExpertSizes | None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def is_gated(self) -> bool:
        return self.up_width > self.inner_width


class Schedule(NamedTuple):
    """Of a pipeline. Without one, there is one stage and one microbatch."""

    stages: int
    microbatches: int
    filled: float  # the share of the stages' slots that have a block

    @property
    def ticks(self) -> int:
        return self.microbatches + self.stages - 1

    @property
    def idle_share(self) -> float:
        return 1 - self.filled * self.microbatches / self.ticks


class ModelSizes(NamedTuple):
    config: Any
    blocks: list[BlockSizes]
    head: Matrices  # empty if the workload applies none
    generates: bool
    chunk: int  # the tokens of a row that go through the blocks at once
    schedule: Schedule

    @classmethod
    def of(cls, model: Any, layers: LayerSample, work: Workload) -> "ModelSizes":
        """`model` has only the sampled `layers`."""
        paths = {id(param): path for path, param in named_params(model).items()}
        trainable = split_trainable(model, work.train)[0] if work.train else {}
        share = model.layout.share

        def matrices(params: Iterable[nnx.Param]) -> Matrices:
            found = [param for param in params if len(param.declaration.groups) > 1]
            values = {paths[id(p)]: math.prod(map(share, p.declaration.axes)) for p in found}
            return Matrices(
                values=sum(values.values()),
                trained=sum(count for path, count in values.items() if path in trainable),
                largest=max(values.values(), default=0),
                stored_bytes=device_bytes(found) * work.weight_shards,
            )

        def expert_sizes(mixture: MixtureOfExperts) -> ExpertSizes:
            experts = mixture.experts
            inner = share(experts.each.down_proj.weight.declaration.axes[-1])
            own = matrices(named_params(experts).values())
            return ExpertSizes(own, experts.count, mixture.top_k, inner)

        def block_sizes(block: Any, count: int) -> BlockSizes:
            attentions, params = find_nodes(block, Attention).values(), named_params(block).values()
            norms = find_nodes(block, (RMSNorm, LayerNorm)).values()
            feed_forwards = find_nodes(block, (FeedForward, GatedFeedForward)).values()
            projections = [
                param.declaration.groups
                for param in params
                if param.declaration.role is Role.PROJECTION and "expert" not in param.axes
            ]
            mixtures = find_nodes(block, MixtureOfExperts).values()

            def feed_forward_width(sides: Iterable[tuple]) -> int:
                wide = (axes for axes in sides if any(axis.name == "mlp" for axis in axes))
                return sum(math.prod(map(share, axes)) for axes in wide)

            return BlockSizes(
                layers=count,
                matrices=matrices(params),
                heads=sum(share(each.kv_heads) * share(each.heads) for each in attentions),
                head_dim=max((each.head_dim for each in attentions), default=0),
                window=next((each.window for each in attentions), None),
                has_softcap=any(each.softcap for each in attentions),
                has_dropout=bool(work.train) and any(each.dropout.rate for each in attentions),
                normalizes_heads=any(each.q_norm is not None for each in attentions),
                stream_norms=sum(norm.weight.axes == ("embed",) for norm in norms),
                activation=next((each.activation for each in feed_forwards), ""),
                key_width=sum(share(each.kv_heads) * each.head_dim for each in attentions),
                inner_width=feed_forward_width(inputs for _, inputs in projections),
                up_width=feed_forward_width(outputs for outputs, _ in projections),
                is_quantized=bool(find_nodes(block, Quantized)),
                experts=next(map(expert_sizes, mixtures), None),
            )

        generates = isinstance(model, CausalLM) and not work.train
        length = work.sequence_length
        has_head = generates or (work.train and hasattr(model, "head"))
        chunk = prefill_chunk(work.rows, length) if generates else length
        if work.pp == 1:
            parts = 1
        else:
            parts = (
                chunk_count(chunk, work.pp) if generates else microbatch_count(work.rows, work.pp)
            )
        return cls(
            config=model.config,
            blocks=[block_sizes(*each) for each in layers.blocks(model)],
            head=matrices(named_params(model.head.table).values()) if has_head else Matrices(),
            generates=generates,
            chunk=chunk,
            schedule=Schedule(work.pp, parts, len(layers.types) / (work.pp * sum(layers.counts))),
        )

    @property
    def step_schedule(self) -> Schedule:
        """Of the step whose speed is estimated. A decode step has one microbatch."""
        return self.schedule._replace(microbatches=1) if self.generates else self.schedule

    def tokens(self, work: Workload) -> float:
        """That a device takes through a block at once."""
        if self.generates:
            return -(-self.chunk // work.cp) / self.schedule.microbatches
        return -(-work.rows // self.schedule.microbatches) * work.length

    @property
    def layers(self) -> int:
        return sum(block.layers for block in self.blocks)

    @property
    def in_blocks(self) -> Matrices:
        """Those of all layers together."""
        return Matrices(
            values=sum(b.layers * b.matrices.values for b in self.blocks),
            trained=sum(b.layers * b.matrices.trained for b in self.blocks),
            largest=max(b.matrices.largest for b in self.blocks),
            stored_bytes=sum(b.layers * b.matrices.stored_bytes for b in self.blocks),
        )
