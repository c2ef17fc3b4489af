"""Abstract models. One load asks for the same one several times, and a copy is much quicker."""

from functools import lru_cache
from typing import Any

from jax.typing import DTypeLike

from jaxmodels.modeling.base import Model, float_dtype
from jaxmodels.modeling.config import Config
from jaxmodels.sharding.axes import AnyMesh, Rules
from jaxmodels.sharding.parameters import copied


def outline_of(
    cls: type[Model],
    config: Config,
    mesh: AnyMesh | None = None,
    rules: Rules | None = None,
    dtype: DTypeLike = "float32",
) -> Any:
    # By the config's identity, since an equal one may be spelt in another way when it is saved.
    return copied(_built(cls, id(config), config, mesh=mesh, rules=rules, dtype=float_dtype(dtype)))


@lru_cache(maxsize=8)
def _built(cls: type[Model], identity: int, config: Config, **placement: Any) -> Model:
    return cls(config, rngs=None, **placement)
