"""The options of a plan, and the abstract model that they describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractDevice, AbstractMesh

from jaxmodels.errors import JaxModelsError, is_number, require_int, unknown
from jaxmodels.kernels.platform import Platform
from jaxmodels.layers.experts import require_runnable_experts
from jaxmodels.lora.adapt import USUAL_RANK, add_lora
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.memory_advice import Options
from jaxmodels.modeling.registry import class_for_task
from jaxmodels.modeling.sizing import LayerSample, sample_layers
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.modeling.tasks import MaskedToken
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.sharding.axes import MESH_AXES, AnyMesh, Rules
from jaxmodels.sharding.mesh import make_mesh, mesh_shape
from jaxmodels.training.rollouts.batches import BatchShape
from jaxmodels.training.state import refuse_float16
from jaxmodels.training.trainable import KINDS

_TRAINING_DEFAULTS: Options = {
    "accumulate": 1,
    "rematerialize": False,
    "optimizer": None,
    "num_generations": None,
}
# With a device stated, no layer asks JAX for its default one, which would start a backend.
_ANY_ACCELERATOR = AbstractDevice(device_kind="", num_cores=None, platform="accelerator")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The arguments of `jm.plan` for one mesh, with their defaults filled in."""

    tp: int = 1
    dp: int = 1
    fsdp: int = 1
    ep: int = 1
    cp: int = 1
    pp: int = 1
    sequence_parallel: bool = False
    batch_size: int
    sequence_length: int
    dtype: str
    quantize: str | None
    train: str | None
    lora_rank: int | None
    accumulate: int
    rematerialize: bool
    optimizer: optax.GradientTransformation | None
    num_generations: int | None = None
    beta: float = 0.0

    def __post_init__(self) -> None:
        for name in (*MESH_AXES, "batch_size", "sequence_length", "accumulate"):
            require_int(name, getattr(self, name), 1)
        self._check_training_options()
        if self.sequence_parallel and self.tp == 1:
            raise JaxModelsError(
                "sequence_parallel splits tokens over tp, so that must be above 1."
            )

    def _check_training_options(self) -> None:
        if self.train not in (None, *KINDS):
            raise JaxModelsError(unknown("train", self.train, KINDS))
        for name, default in _TRAINING_DEFAULTS.items():
            if getattr(self, name) != default and not self.train:
                raise JaxModelsError(
                    f'{name} is about training, so also give train, such as "all".'
                )
        if self.lora_rank is not None and self.train != "lora":
            raise JaxModelsError('lora_rank needs train="lora".')
        if self.num_generations is not None:
            require_int("num_generations", self.num_generations, 2)
        if not is_number(self.beta, 0) or (self.beta and self.num_generations is None):
            raise JaxModelsError("beta is a number of at least 0, and needs num_generations.")
        if self.accumulate > self.batch_size * (self.num_generations or 1):
            raise JaxModelsError(
                "accumulate cuts a batch into parts, so it can't exceed batch_size."
            )
        if self.train:
            refuse_float16(self.dtype)
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise JaxModelsError(f"optimizer must be one of optax's, not {self.optimizer!r}.")

    @property
    def options(self) -> Options:
        """All but the optimizer, which JSON can't hold, and those of rollouts if there are none."""
        left_out = (
            ["optimizer"] if self.num_generations else ["optimizer", "num_generations", "beta"]
        )
        names = [field.name for field in fields(self) if field.name not in left_out]
        return {name: getattr(self, name) for name in names}

    def with_options(self, options: Options) -> Self:
        return replace(self, **options)

    @property
    def mesh(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in MESH_AXES}

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def replicas(self) -> int:
        """How many ways the batch is split."""
        return self.dp * self.fsdp * self.ep

    @property
    def itemsize(self) -> int:
        """The bytes in one value of an activation."""
        return jnp.dtype(self.dtype).itemsize

    @property
    def rows_on_a_device(self) -> int:
        """In one pass, padding included."""
        return -(-self.batch_size // (self.replicas * self.accumulate))

    @property
    def length_on_a_device(self) -> int:
        """How many of a row's tokens a device works on."""
        return -(-self.sequence_length // self.cp)

    @property
    def stream_shards(self) -> int:
        """How many devices split the residual stream's tokens once more."""
        return self.tp if self.sequence_parallel else 1

    @property
    def sampling(self) -> Self:
        """With `num_generations`: the inference that samples a batch of completions."""
        rows = self.batch_size * (self.num_generations or 1)
        training = {**_TRAINING_DEFAULTS, "train": None, "lora_rank": None, "beta": 0.0}
        return self.with_options({**training, "batch_size": rows})

    @property
    def learning(self) -> Self:
        """With `num_generations`: the training on such a batch, as it is packed at its longest."""
        shape = BatchShape.holding(
            self.sampling.batch_size,
            self.sequence_length,
            replicas=self.replicas,
            accumulate=self.accumulate,
            budget=Platform.tokens_per_batch,
        )
        return replace(
            self,
            batch_size=shape.microbatches * shape.rows,
            sequence_length=shape.length,
            accumulate=shape.microbatches,
            num_generations=None,
            beta=0.0,
        )

    def shallow_model(self, spec: ModelSpec) -> tuple[Model, LayerSample]:
        """A model with just enough layers to stand for one stage's, and how they do so."""
        sample = sample_layers(self.model_class(spec), spec.config)
        if not sample.types:
            raise JaxModelsError(f"{spec.name} has no stack of blocks, which a plan goes by.")
        mesh = abstract_mesh(self.mesh | {"pp": 1})
        return self._model(spec._replace(config=sample.config), mesh), sample.on_a_stage(self.pp)

    def whole_model(self, spec: ModelSpec, devices: Sequence[jax.Device]) -> Model:
        """An abstract model with all its layers, on devices that it can be compiled for."""
        return self._model(spec, make_mesh(**self.mesh, devices=devices))

    def model_class(self, spec: ModelSpec) -> type[Model]:
        """To train, an encoder needs a head, and that for masked tokens is the largest."""
        if self.train and spec.model_class.task is None:
            return class_for_task(spec.config.model_type, MaskedToken) or spec.model_class
        return spec.model_class

    def _model(self, spec: ModelSpec, mesh: AnyMesh) -> Model:
        rules = Rules(residual="tp" if self.sequence_parallel else None)
        cls = self.model_class(spec)
        model = cls(spec.config, rngs=None, mesh=mesh, rules=rules, dtype=self.dtype)
        model = WeightStorage(self.quantize).of(model, spec.schemes(model))
        if self.train == "lora":
            model = add_lora(model, rank=USUAL_RANK if self.lora_rank is None else self.lora_rank)
        require_runnable_experts(model)
        return model


def abstract_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    """As `jm.make_mesh` would make it, of accelerators that we know nothing more about."""
    shape = mesh_shape(sizes)
    return AbstractMesh(tuple(shape.values()), tuple(shape), abstract_device=_ANY_ACCELERATOR)
