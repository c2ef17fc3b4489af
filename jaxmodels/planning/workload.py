"""The options of a plan, and the shallow model that they describe."""

from dataclasses import dataclass
from typing import Any

import optax
from jax.sharding import AbstractMesh

from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.lora.adapt import USUAL_RANK, add_lora
from jaxmodels.models.registry import class_for_task
from jaxmodels.models.sizing import LayerSample, sample_layers
from jaxmodels.models.storage import WeightStorage
from jaxmodels.models.tasks import MaskedToken
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.sharding.axes import Rules
from jaxmodels.training.state import refuse_float16
from jaxmodels.training.trainable import KINDS

_FOR_TRAINING = {"accumulate": 1, "rematerialize": False, "fully_sharded": False, "optimizer": None}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`jm.plan` says what each means."""

    tp: int
    dp: int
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
        for name in ("tp", "dp", "batch_size", "sequence_length", "accumulate"):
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
        if self.fully_sharded and self.dp == 1:
            raise JaxModelsError("fully_sharded spreads weights over dp, so that must be above 1.")
        if self.train:
            refuse_float16(self.dtype)
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise JaxModelsError(f"optimizer must be one of optax's, not {self.optimizer!r}.")

    @property
    def rows(self) -> int:
        """That a device works on at once, padding included."""
        return -(-self.batch_size // (self.dp * self.accumulate))

    def shallow_model(self, spec: ModelSpec) -> tuple[Any, LayerSample]:
        """With just enough layers to stand for all of them, and how it does."""
        cls = spec.model_class
        if self.train and cls.task is None:  # an encoder needs a head, and this is the largest
            cls = class_for_task(spec.config.model_type, MaskedToken) or cls
        sample = sample_layers(cls, spec.config)
        model = cls(
            sample.config,
            rngs=None,
            mesh=AbstractMesh((self.dp, self.tp), ("dp", "tp")),
            rules=Rules(embed="dp" if self.fully_sharded else None),
            dtype=self.dtype,
        )
        model = WeightStorage(self.quantize).of(model)
        if self.train == "lora":
            model = add_lora(model, rank=USUAL_RANK if self.lora_rank is None else self.lora_rank)
        return model, sample
