"""The options of a plan, and the model that they describe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh

from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.layers.experts import require_runnable_experts
from jaxmodels.lora.adapt import USUAL_RANK, add_lora
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.registry import class_for_task
from jaxmodels.modeling.sizing import LayerSample, sample_layers
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.modeling.tasks import MaskedToken
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.sharding.axes import MESH_AXES, AnyMesh, Rules
from jaxmodels.sharding.mesh import make_mesh, mesh_shape
from jaxmodels.training.precision import refuse_float16
from jaxmodels.training.trainable import KINDS

_FOR_TRAINING = {"accumulate": 1, "rematerialize": False, "fully_sharded": False, "optimizer": None}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`jm.plan` says what each means."""

    tp: int
    dp: int
    fsdp: int
    ep: int
    cp: int
    pp: int
    sequence_parallel: bool
    batch_size: int
    sequence_length: int
    dtype: str
    quantize: str | None
    train: str | None
    lora_rank: int | None
    accumulate: int
    rematerialize: bool
    fully_sharded: bool
    optimizer: Any

    def __post_init__(self) -> None:
        for name in (*MESH_AXES, "batch_size", "sequence_length", "accumulate"):
            require_int(name, getattr(self, name), 1)
        if self.train not in (None, *KINDS):
            raise JaxModelsError(unknown("train", self.train, KINDS))
        given = [name for name, off in _FOR_TRAINING.items() if getattr(self, name) != off]
        if given and not self.train:
            raise JaxModelsError(
                f'{given[0]} is about training, so also give train, such as "all".'
            )
        if self.lora_rank is not None and self.train != "lora":
            raise JaxModelsError('lora_rank needs train="lora".')
        if self.accumulate > self.batch_size:
            raise JaxModelsError(
                "accumulate cuts a batch into parts, so it can't exceed batch_size."
            )
        if self.fully_sharded and self.fsdp > 1:
            raise JaxModelsError(
                "fsdp and fully_sharded are two ways to ask for FSDP. Give only fsdp."
            )
        if self.fully_sharded and self.dp == 1:
            raise JaxModelsError("fully_sharded spreads weights over dp, so that must be above 1.")
        if self.sequence_parallel and self.tp == 1:
            raise JaxModelsError(
                "sequence_parallel splits tokens over tp, so that must be above 1."
            )
        if self.train:
            refuse_float16(self.dtype)
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise JaxModelsError(f"optimizer must be one of optax's, not {self.optimizer!r}.")

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def mesh(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in MESH_AXES}

    @property
    def itemsize(self) -> int:
        """Of an activation."""
        return jnp.dtype(self.dtype).itemsize

    @property
    def weight_shards(self) -> int:
        """Over how many devices FSDP spreads each weight. Without it, 1."""
        return self.dp if self.fully_sharded else self.fsdp

    @property
    def rows(self) -> int:
        """That a device works on in one pass, padding included."""
        return -(-self.batch_size // (self.dp * self.fsdp * self.ep * self.accumulate))

    @property
    def length(self) -> int:
        """The tokens of a row that a device works on."""
        return -(-self.sequence_length // self.cp)

    @property
    def stream_shards(self) -> int:
        """How many devices split the residual stream's tokens once more."""
        return self.tp if self.sequence_parallel else 1

    def shallow_model(self, spec: ModelSpec) -> tuple[Any, LayerSample]:
        """With just enough layers to stand for all of them, and how it does. It needs no device."""
        sample = sample_layers(self._model_class(spec), spec.config)
        sizes = mesh_shape(self.mesh | {"pp": 1})
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
        return self._model(spec._replace(config=sample.config), mesh), sample.on_a_stage(self.pp)

    def whole_model(self, spec: ModelSpec, devices: Sequence[Any]) -> Any:
        """Abstract, on devices that it can be compiled for."""
        return self._model(spec, make_mesh(**self.mesh, devices=devices))

    def _model(self, spec: ModelSpec, mesh: AnyMesh) -> Any:
        rules = Rules(
            embed="dp" if self.fully_sharded else None,
            residual="tp" if self.sequence_parallel else None,
        )
        cls = self._model_class(spec)
        model = cls(spec.config, rngs=None, mesh=mesh, rules=rules, dtype=self.dtype)
        model = WeightStorage(self.quantize).of(model, spec.schemes(model))
        if self.train == "lora":
            model = add_lora(model, rank=USUAL_RANK if self.lora_rank is None else self.lora_rank)
        require_runnable_experts(model)
        return model

    def _model_class(self, spec: ModelSpec) -> type[Model]:
        """To train, an encoder needs a head, and that for masked tokens is the largest."""
        if self.train and spec.model_class.task is None:
            return class_for_task(spec.config.model_type, MaskedToken) or spec.model_class
        return spec.model_class
