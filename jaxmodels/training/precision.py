"""TEMPORARY, until planning/ has switched."""

from jaxmodels.training.state import refuse_float16 as refuse_float16
from jaxmodels.training.trainable import for_training


def configured(model, dtype, rematerialize):  # noqa
    return for_training(model, model.dtype, rematerialize=rematerialize)
