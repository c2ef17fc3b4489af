"""The options of a fine-tuning run, and the optimizer that they describe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import optax

from jaxmodels.errors import JaxModelsError, is_int, is_number, is_seed, unknown
from jaxmodels.modeling.base import Model, float_dtype
from jaxmodels.sharding.parameters import Role, named_params, paths_with_role
from jaxmodels.training.optimizer import OnStoredArrays
from jaxmodels.training.trainable import KINDS

SCHEDULES = ("cosine", "linear", "constant")
_USUAL_RATES = {"all": 2e-5, "lora": 2e-4, "adapters": 8e-4}
_OF_THE_OPTIMIZER = (
    "learning_rate",
    "encoder_learning_rate",
    "warmup",
    "schedule",
    "weight_decay",
    "clip",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`jm.finetune` says what each means."""

    train: str
    epochs: float | None = None
    steps: int | None = None
    batch_size: int = 8
    accumulate: int = 1
    max_length: int | None = None
    packing: bool = False
    loss: Callable | None = None
    dpo_beta: float | None = None
    optimizer: Any = None
    learning_rate: float | None = None
    encoder_learning_rate: float | None = None
    warmup: float = 0.05
    schedule: str = "cosine"
    weight_decay: float = 0.0
    clip: float = 1.0
    dtype: Any = None
    rematerialize: bool = False
    eval_fraction: float | None = None
    eval_every: int | None = None
    save_every: int = 100
    seed: int = 0

    @classmethod
    def of(cls, options: Mapping[str, Any], usual_kind: str) -> "Settings":
        """An option that is None counts as not given."""
        problems = [unknown("the option", name, OPTIONS) for name in options if name not in OPTIONS]
        given = {name: v for name, v in options.items() if v is not None and name in OPTIONS}
        problems += [
            f"{name} must be {demand}, not {given[name]!r}"
            for names, demand, holds in _DEMANDS
            for name in names.split()
            if name in given and not holds(given[name])
        ]
        if "epochs" in given and "steps" in given:
            problems.append("give epochs or steps, not both")
        if "loss" in given and "dpo_beta" in given:
            problems.append("your loss would ignore dpo_beta")
        if "optimizer" in given:
            problems += [
                f"your optimizer would ignore {n}" for n in _OF_THE_OPTIMIZER if n in given
            ]
        if not problems and given.get("accumulate", 1) > given.get("batch_size", cls.batch_size):
            problems.append("accumulate cuts a batch into parts, so it can't exceed batch_size")
        if problems:
            raise JaxModelsError("These training options aren't valid:", problems)
        given.setdefault("train", usual_kind)
        return cls(**given)

    def rate_at(self, steps: int, peak: float | None = None) -> optax.Schedule:
        """Up in a line and then down, and never zero at a step that is taken."""
        peak = peak or self.learning_rate or _USUAL_RATES[self.train]
        rising = min(round(self.warmup * steps) if self.warmup < 1 else int(self.warmup), steps - 1)
        falling = {
            "cosine": optax.cosine_decay_schedule(peak, steps - rising),
            "linear": optax.linear_schedule(peak, 0, steps - rising),
            "constant": optax.constant_schedule(peak),
        }[self.schedule]
        return optax.join_schedules([lambda n: peak * (n + 1) / (rising + 1), falling], [rising])

    def make_optimizer(self, steps: int, model: Model) -> optax.GradientTransformation:
        if self.optimizer is not None:
            return self.optimizer
        usual = model.training_defaults
        declarations = {path: param.declaration for path, param in named_params(model).items()}
        encoder = set(paths_with_role(model, Role.IMAGE_ENCODER))

        def decays(params: Mapping[str, Any]) -> dict[str, bool]:
            """What a checkpoint has as a matrix does, however many axes it is stored with."""
            return {path: len(declarations[path].groups) > 1 for path in params}

        def adamw(peak: float | None) -> optax.GradientTransformation:
            rate, b2 = self.rate_at(steps, peak), usual.get("b2", 0.999)
            return optax.adamw(rate, b2=b2, weight_decay=self.weight_decay, mask=decays)

        update = adamw(None)
        if encoder:
            slower = usual.get("encoder_rate_with_adapters") if self.train == "adapters" else None
            update = optax.partition(
                {False: update, True: adamw(self.encoder_learning_rate or slower)},
                lambda params: {name: name in encoder for name in params},
            )
        clip = optax.clip_by_global_norm(self.clip or float("inf"))
        return OnStoredArrays.of(optax.chain(clip, update))


OPTIONS = tuple(field.name for field in fields(Settings))
_DEMANDS: list[tuple[str, str, Any]] = [
    ("train", " or ".join(KINDS), lambda v: v in KINDS),
    ("schedule", " or ".join(SCHEDULES), lambda v: v in SCHEDULES),
    (
        "steps batch_size accumulate eval_every save_every",
        "a whole number above 0",
        lambda v: is_int(v, 1),
    ),
    ("max_length", "a whole number of at least 8", lambda v: is_int(v, 8)),
    (
        "epochs learning_rate encoder_learning_rate dpo_beta",
        "above 0",
        lambda v: is_number(v, 1e-30),
    ),
    ("warmup weight_decay clip", "a number of at least 0", lambda v: is_number(v, 0)),
    ("eval_fraction", "from 0 to below 1", lambda v: is_number(v, 0) and v < 1),
    ("seed", "a whole number from 0 and below 2**32", is_seed),
    ("dtype", "float32 or bfloat16", lambda v: float_dtype(v).name != "float16"),
    ("rematerialize packing", "True or False", lambda v: isinstance(v, bool)),
    ("loss", "a function of (model, batch, key)", callable),
    ("optimizer", "one of optax's", lambda v: isinstance(v, optax.GradientTransformation)),
]
