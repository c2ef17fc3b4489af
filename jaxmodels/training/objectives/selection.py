"""Which objective trains a model: the one that its rows call for, or the user's `loss=`."""

from collections.abc import Mapping
from functools import partial

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.base import Model
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.contrastive import Contrastive
from jaxmodels.training.objectives.custom import CustomLoss, LossFunction
from jaxmodels.training.objectives.dpo import Dpo, dpo_loss
from jaxmodels.training.objectives.grpo import Grpo
from jaxmodels.training.objectives.reward_model import RewardModel
from jaxmodels.training.objectives.supervised import Supervised

# The first that an option asks for, or that takes the rows, is selected.
OBJECTIVES: tuple[type[Objective], ...] = (Grpo, Contrastive, RewardModel, Dpo, Supervised)
OBJECTIVE_OF_OPTION = {name: cls for cls in OBJECTIVES for name in cls.option_names}


def objective_for_rows(
    model: Model,
    row_format: str | None,
    loss: LossFunction | None,
    options: Mapping[str, Json],
    rules: RunRules,
) -> Objective:
    """For `jm.finetune` and `jm.evaluate`. `options` are those that belong to some objective."""
    selected = next(
        cls for cls in OBJECTIVES if cls.selecting_option in options or cls.takes(model, row_format)
    )
    for name in options:
        if name not in selected.option_names:
            raise JaxModelsError(f"{name} is for {OBJECTIVE_OF_OPTION[name].rows_description}.")
    objective = selected.from_options(options, rules)
    return objective if loss is None else _for_function(loss, rules, replaced=objective)


def objective_for_loss(loss: LossFunction | Objective | None) -> Objective:
    """For `jm.TrainState.create`, which sees no rows."""
    if loss is None:
        return Supervised()
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        raise JaxModelsError(f"loss must be a function of (model, batch, key), not {loss!r:.60}.")
    return _for_function(loss, RunRules(), replaced=None)


def _for_function(loss: LossFunction, rules: RunRules, replaced: Objective | None) -> Objective:
    bound = loss if isinstance(loss, partial) else partial(loss)
    if bound.func is dpo_loss:
        return Dpo.from_keywords(rules, **bound.keywords)
    return CustomLoss.of(loss, rules, replaced)
