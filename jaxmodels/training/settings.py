"""The options of a fine-tuning run, checked, and the optimizer that they describe."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

import optax
from jax.typing import DTypeLike

from jaxmodels.errors import Json, is_int, is_number, is_seed, unknown
from jaxmodels.modeling.base import Model, float_dtype
from jaxmodels.sharding.parameters import Role, named_params, paths_with_role
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.custom import LossFunction
from jaxmodels.training.objectives.selection import OBJECTIVE_OF_OPTION
from jaxmodels.training.optimizer import OnStoredArrays
from jaxmodels.training.requirements import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SWITCH,
    OptionValue,
    Requirement,
    bad_values,
    one_of,
    refuse_options,
)
from jaxmodels.training.trainable import KINDS, Weights

SCHEDULES = ("cosine", "linear", "constant")
_DEFAULT_LEARNING_RATES = {"all": 2e-5, "lora": 2e-4, "adapters": 8e-4}
_ADAMW_OPTIONS = (
    "learning_rate",
    "encoder_learning_rate",
    "warmup",
    "schedule",
    "weight_decay",
    "clip",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`jm.finetune` says what each means. `Settings.of` checks them."""

    # What is minimized, over which weights.
    train: str = "all"
    loss: LossFunction | None = None
    objective_options: Mapping[str, Json] = field(default_factory=dict)
    # Batches.
    epochs: float | None = None
    steps: int | None = None
    batch_size: int = 8
    max_length: int | None = None
    packing: bool = False
    seed: int = 0
    # The optimizer: the user's own, or AdamW.
    optimizer: optax.GradientTransformation | None = None
    learning_rate: float | None = None
    encoder_learning_rate: float | None = None
    warmup: float = 0.05
    schedule: str = "cosine"
    weight_decay: float = 0.0
    clip: float = 1.0
    # Memory.
    accumulate: int = 1
    dtype: DTypeLike | None = None
    rematerialize: bool = False
    # Evaluating and saving.
    eval_fraction: float | None = None
    eval_every: int | None = None
    save_every: int = 100

    given: frozenset[str] = frozenset()  # the names of those that the user chose

    @classmethod
    def of(cls, options: Mapping[str, OptionValue]) -> "Settings":
        """One error names every problem. An option that is None counts as not given."""
        problems = [unknown("the option", name, OPTIONS) for name in options if name not in OPTIONS]
        given = {name: value for name, value in options.items() if value is not None}
        problems += bad_values(_REQUIREMENTS, given)
        problems += _conflicts(given)
        cuts_rows = "rewards" not in given  # with those, a row becomes several completions
        batch_size = given.get("batch_size", cls.batch_size)
        if not problems and cuts_rows and given.get("accumulate", 1) > batch_size:
            problems.append("accumulate cuts a batch into parts, so it can't exceed batch_size")
        refuse_options(problems)
        objective_options = {name: given.pop(name) for name in OBJECTIVE_OF_OPTION if name in given}
        return cls(**given, objective_options=objective_options, given=frozenset(given))

    def for_objective(self, objective: Objective) -> "Settings":
        """With its defaults, where the user chose nothing."""
        refuse_options(
            [
                f"{name} doesn't apply to {objective.rows_description}: {reason}"
                for name, reason in objective.refused_settings.items()
                if getattr(self, name)
            ]
        )
        defaults = objective.default_settings
        return replace(self, **{name: defaults[name] for name in defaults.keys() - self.given})

    def count_steps(self, steps_per_epoch: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * steps_per_epoch)

    def learning_rate_schedule(self, steps: int, peak: float | None = None) -> optax.Schedule:
        """Up in a line and then down, and never zero at a step that is taken."""
        rate = peak or self.learning_rate or _DEFAULT_LEARNING_RATES[self.train]
        warmup_steps = round(self.warmup * steps) if self.warmup < 1 else int(self.warmup)
        warmup_steps = min(warmup_steps, steps - 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(rate, steps - warmup_steps),
            "linear": optax.linear_schedule(rate, 0, steps - warmup_steps),
            "constant": optax.constant_schedule(rate),
        }[self.schedule]
        return optax.join_schedules(
            [lambda step: rate * (step + 1) / (warmup_steps + 1), decay], [warmup_steps]
        )

    def make_optimizer(self, steps: int, model: Model) -> optax.GradientTransformation:
        """The user's own, or AdamW with clipping, and with a second rate for an image encoder."""
        if self.optimizer is not None:
            return self.optimizer
        adamw = self._adamw(steps, model)
        if encoder_paths := set(paths_with_role(model, Role.IMAGE_ENCODER)):
            adamw = optax.partition(
                {False: adamw, True: self._adamw(steps, model, self._encoder_rate(model))},
                lambda weights: {path: path in encoder_paths for path in weights},
            )
        clip = optax.clip_by_global_norm(self.clip or float("inf"))
        return OnStoredArrays.of(optax.chain(clip, adamw))

    def _adamw(
        self, steps: int, model: Model, peak: float | None = None
    ) -> optax.GradientTransformation:
        # What a checkpoint has as a matrix decays, however many axes it is stored with.
        params = named_params(model)
        matrices = {path for path, param in params.items() if len(param.declaration.groups) > 1}

        def decays(weights: Weights) -> dict[str, bool]:
            return {path: path in matrices for path in weights}

        return optax.adamw(
            self.learning_rate_schedule(steps, peak),
            b2=model.training_defaults.get("b2", 0.999),
            weight_decay=self.weight_decay,
            mask=decays,
        )

    def _encoder_rate(self, model: Model) -> float | None:
        if self.encoder_learning_rate is None and self.train == "adapters":
            return model.training_defaults.get("encoder_rate_with_adapters")
        return self.encoder_learning_rate


_NOT_OPTIONS = ("objective_options", "given")
OPTIONS = (
    *(setting.name for setting in fields(Settings) if setting.name not in _NOT_OPTIONS),
    *OBJECTIVE_OF_OPTION,
)


_REQUIREMENTS = {
    "train": one_of(KINDS),
    "loss": Requirement("a function of (model, batch, key)", callable),
    "epochs": POSITIVE,
    "steps": COUNT,
    "batch_size": COUNT,
    "max_length": Requirement("a whole number of at least 8", lambda value: is_int(value, 8)),
    "packing": SWITCH,
    "seed": Requirement("a whole number from 0 and below 2**32", is_seed),
    "optimizer": Requirement(
        "one of optax's", lambda value: isinstance(value, optax.GradientTransformation)
    ),
    "learning_rate": POSITIVE,
    "encoder_learning_rate": POSITIVE,
    "warmup": NOT_NEGATIVE,
    "schedule": one_of(SCHEDULES),
    "weight_decay": NOT_NEGATIVE,
    "clip": NOT_NEGATIVE,
    "accumulate": COUNT,
    "dtype": Requirement("float32 or bfloat16", lambda value: float_dtype(value) != "float16"),
    "rematerialize": SWITCH,
    "eval_fraction": Requirement(
        "from 0 to below 1", lambda value: is_number(value, 0) and value < 1
    ),
    "eval_every": COUNT,
    "save_every": COUNT,
}


def _conflicts(given: Mapping[str, OptionValue]) -> list[str]:
    problems = []
    if "epochs" in given and "steps" in given:
        problems.append("give epochs or steps, not both")
    if "loss" in given:
        problems += [f"your loss would ignore {n}" for n in OBJECTIVE_OF_OPTION if n in given]
    if "optimizer" in given:
        problems += [f"your optimizer would ignore {n}" for n in _ADAMW_OPTIONS if n in given]
    return problems
