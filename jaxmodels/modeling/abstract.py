"""Abstract models. One load asks for the same one several times, and a copy is much quicker."""

from functools import lru_cache

import numpy as np
from jax.typing import DTypeLike

from jaxmodels.modeling.base import M, Model, float_dtype
from jaxmodels.modeling.config import Config
from jaxmodels.sharding.axes import AnyMesh, Rules
from jaxmodels.sharding.parameters import copied


def build_abstract(
    cls: type[M],
    config: Config,
    mesh: AnyMesh | None = None,
    rules: Rules | None = None,
    dtype: DTypeLike = "float32",
) -> M:
    """A model of shapes and shardings, which the caller may change."""
    model = copied(_cached_model(cls, config, id(config), mesh, rules, float_dtype(dtype)))
    assert isinstance(model, cls)
    return model


@lru_cache(maxsize=8)
def _cached_model(
    cls: type[Model],
    config: Config,
    config_id: int,  # since an equal config may be spelt in another way when it is saved
    mesh: AnyMesh | None,
    rules: Rules | None,
    dtype: np.dtype,
) -> Model:
    return cls(config, rngs=None, mesh=mesh, rules=rules, dtype=dtype)
