"""The sizes that one device works with, from which memory, traffic and speed are estimated."""

import math
from dataclasses import dataclass, replace
from typing import Self

import jax
from flax import nnx

from jaxmodels.layers.head import Head
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.microbatches import chunk_count, microbatch_count
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM, without_head
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.sizing import LayerSample
from jaxmodels.planning.blocks import BlockReader, BlockSizes, Matrices, count_stream_norms
from jaxmodels.planning.programs import prefill_chunk
from jaxmodels.planning.sums import Sums, model_sums
from jaxmodels.planning.workload import Workload
from jaxmodels.sharding.parameters import Role, find_nodes, named_params, paths_with_role
from jaxmodels.training.trainable import split_trainable


@dataclass(frozen=True)
class Schedule:
    """A pipeline's. Without one, there is one stage and one microbatch."""

    stages: int
    microbatches: int
    filled: float  # the fraction of the stages' slots that have a block

    @property
    def ticks(self) -> int:
        return self.microbatches + self.stages - 1

    @property
    def ticks_per_microbatch(self) -> float:
        """How much more a stage computes and sends than it needs to, since it runs while idle."""
        return self.ticks / self.microbatches

    @property
    def idle_share(self) -> float:
        return 1 - self.filled * self.microbatches / self.ticks


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """A model as one device sees it, in the workload `work`."""

    work: Workload
    width: int  # of the residual stream
    blocks: list[BlockSizes]
    head: Matrices  # empty if the workload applies none
    trained_in_embeddings: int  # the values, without those that the head shares
    embedding_sums: Sums
    layer_inputs: int  # the values that a token has for all the layers, if each has its own
    outer_norms: int  # LayerNorms outside the blocks
    is_causal: bool
    generates: bool
    schedule: Schedule

    @classmethod
    def of(cls, model: Model, sample: LayerSample, work: Workload) -> Self:
        """`model` has only the layers of the `sample`."""
        params = named_params(model)
        trainable = split_trainable(model, work.train)[0] if work.train else {}
        generates = isinstance(model, CausalLM) and not work.train
        trained = [params[path] for path in trainable]
        reader = BlockReader(model.layout, trained, has_cache=generates)
        sums = model_sums(type(model), sample.config, work.tp)
        blocks = [
            reader.block(block, sample.counts[number], sums.by_block.get(number, Sums()))
            for number, block in sample.blocks(model).items()
        ]
        head: Head | None = getattr(model, "head", None) if generates or work.train else None
        head_matrices = Matrices() if head is None else reader.matrices(head.table)
        tables = [params[path] for path in paths_with_role(model, Role.EMBEDDING)]
        stacks = find_nodes(model, BlockStack).values()
        norms_in_blocks = sum(count_stream_norms(stack, LayerNorm) for stack in stacks)
        filled = len(sample.types) / (work.pp * sum(sample.counts))
        return cls(
            work=work,
            width=model.config.hidden_size,
            blocks=blocks,
            head=head_matrices,
            trained_in_embeddings=reader.matrices(nnx.List(tables)).trained - head_matrices.trained,
            outer_norms=count_stream_norms(model, LayerNorm) - norms_in_blocks,
            layer_inputs=len(sample.types) * _layer_input_width(without_head(model)),
            embedding_sums=sums.outside_blocks,
            is_causal=isinstance(without_head(model), Decoder | EncoderDecoder),
            generates=generates,
            schedule=Schedule(work.pp, _microbatches(work, generates=generates), filled),
        )

    def of_encoder(self, model: EncoderDecoder, sample: LayerSample) -> Self:
        """Given a decoder's sizes, its encoder's. An engine encodes one source at a time."""
        work = replace(self.work, sequence_length=model.source_length(self.work.sequence_length))
        if self.generates:
            work = replace(work, batch_size=work.replicas)
        params = named_params(model)
        trainable = split_trainable(model, work.train)[0] if work.train else {}
        reader = BlockReader(model.layout, [params[path] for path in trainable], has_cache=False)
        sums = model_sums(type(model), sample.config, work.tp, of_encoder=True)
        layers = round(sample.encoder_layers * sample.encoder_share)
        block = model.encoder.layers.single_blocks[0]
        return replace(
            self,
            work=work,
            blocks=[reader.block(block, layers, sums.by_block.get(0, Sums()))],
            head=Matrices(),
            trained_in_embeddings=0,
            embedding_sums=sums.outside_blocks,
            is_causal=False,
            generates=False,
            schedule=replace(self.schedule, microbatches=_microbatches(work, generates=False)),
        )

    @property
    def step_schedule(self) -> Schedule:
        """That of the step whose speed is estimated. A decode step has one microbatch."""
        return replace(self.schedule, microbatches=1) if self.generates else self.schedule

    @property
    def tokens(self) -> float:
        """How many a device takes through a block at once."""
        work, microbatches = self.work, self.schedule.microbatches
        if self.generates:
            chunk = prefill_chunk(work.rows_on_a_device, work.sequence_length)
            return -(-chunk // work.cp) / microbatches
        return -(-work.rows_on_a_device // microbatches) * work.length_on_a_device

    @property
    def stream_bytes(self) -> int:
        """Of one token's hidden state."""
        return self.width * self.work.itemsize

    @property
    def layers(self) -> int:
        return sum(block.layers for block in self.blocks)

    @property
    def in_blocks(self) -> Matrices:
        """The matrices of all its layers together."""
        return Matrices(
            values=sum(block.layers * block.matrices.values for block in self.blocks),
            trained=sum(block.layers * block.matrices.trained for block in self.blocks),
            largest=max(block.matrices.largest for block in self.blocks),
            stored_bytes=sum(block.layers * block.matrices.stored_bytes for block in self.blocks),
        )


def _layer_input_width(model: Model) -> int:
    if not isinstance(model, Decoder) or type(model).embed_for_layers is Decoder.embed_for_layers:
        return 0
    ids = jax.ShapeDtypeStruct((model.layout.shards("batch"), 1), "int32")
    inputs = jax.eval_shape(lambda m, ids: m.embed_for_layers(ids, m.embed_ids(ids)), model, ids)
    return 0 if inputs is None else math.prod(inputs.shape[3:])


def _microbatches(work: Workload, *, generates: bool) -> int:
    """A prefill is cut along its tokens, and anything else along its rows."""
    if work.pp == 1:
        return 1
    if generates:
        return chunk_count(prefill_chunk(work.rows_on_a_device, work.sequence_length), work.pp)
    return microbatch_count(work.rows_on_a_device, work.pp)
