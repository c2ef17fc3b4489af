"""`jm.TrainState`: all that a training step reads and writes, and how that is sharded."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxmodels.errors import JaxModelsError, require_seed
from jaxmodels.modeling.base import Model, float_dtype, require_weights
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import named_params
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.custom import LossFunction
from jaxmodels.training.objectives.selection import objective_for_loss
from jaxmodels.training.objectives.supervised import Supervised
from jaxmodels.training.optimizer import OnStoredArrays, on_stored_arrays
from jaxmodels.training.trainable import (
    Selection,
    Weights,
    for_training,
    join_trainable,
    split_trainable,
)

T = TypeVar("T")


class TrainState(struct.PyTreeNode):
    """A model in training. `create` makes one, and `jm.train_step` makes the next.

    Attributes:
        trainable: Float32 arrays by their paths, padded, fused and stacked as on the devices.
        opt_state: The optimizer's state. What mirrors a weight is stored and sharded like it.
        step: How many updates have been made.
        frozen: The rest of the model.
    """

    trainable: Weights
    opt_state: optax.OptState
    step: jax.Array
    seed: jax.Array
    frozen: Model
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    objective: Objective = struct.field(default_factory=Supervised)

    @classmethod
    def create(
        cls,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        train: Selection = None,
        dtype: DTypeLike | None = None,
        rematerialize: bool = False,
        seed: int = 0,
        loss: LossFunction | Objective | None = None,
    ) -> "TrainState":
        """Start training `model`, on its mesh. The model itself is left as it is.

        Args:
            model: With a head. For FSDP, load it on a mesh that has `fsdp`.
            optimizer: Any of optax's. On any mesh, it gets the weights under the names and in the
                shapes that `model.state_dict()` has.
            train: "all", "lora" or "adapters", as in `jm.split_trainable`.
            dtype: To compute in: "float32" or "bfloat16". By default, the model's. Trainable
                weights are float32 either way, since small updates would be rounded away.
            rematerialize: Compute each block again in the backward pass, to save memory.
            seed: For dropout.
            loss: In place of the head's own, a function of `(model, batch, key)` that returns
                `(losses, weights)` for each row or token, and optionally a dict of metrics like
                them. A step minimizes their weighted mean. Bind a teacher or other arrays to it
                with `functools.partial`.
        """
        require_weights(model)
        objective = objective_for_loss(loss)
        require_seed(seed)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise JaxModelsError(
                f"optimizer must be optax's, like optax.adamw(1e-4), not {optimizer!r}."
            )
        view = for_training(model, _compute_dtype(model, dtype), rematerialize=rematerialize)
        trainable, frozen = split_trainable(view, train)

        @jax.jit
        def initialize(trainable: Weights) -> _Arrays:
            return pin_shardings(frozen, _initial_arrays(trainable, frozen, optimizer, seed))

        with jax.set_mesh(None):
            objective = objective.start(model, trainable, frozen)
            arrays = initialize(trainable)
        return cls(**arrays._asdict(), frozen=frozen, optimizer=optimizer, objective=objective)

    @property
    def model(self) -> Model:
        """The model so far. It shares arrays with this state, which the next step consumes."""
        return join_trainable(self.trainable, self.frozen)


def abstract_state(
    model: Model,
    optimizer: optax.GradientTransformation | None = None,
    *,
    train: Selection,
    rematerialize: bool = False,
) -> TrainState:
    """The shapes and shardings that `TrainState.create` would give. By default, for AdamW."""
    if optimizer is None:
        optimizer = OnStoredArrays.of(optax.adamw(1e-4))
    view = for_training(model, model.dtype, rematerialize=rematerialize)
    trainable, frozen = split_trainable(view, train)
    params = named_params(frozen)

    def with_sharding(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        param = mirrored_param(params, path, leaf, frozen.layout)
        sharding = None if param is None else frozen.layout.storage(param.declaration.axes)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    unsharded = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in trainable.items()}
    shapes = jax.eval_shape(lambda x: _initial_arrays(x, frozen, optimizer, seed=0), unsharded)
    arrays: _Arrays = jax.tree.map_with_path(with_sharding, shapes)
    return TrainState(**arrays._asdict(), frozen=frozen, optimizer=optimizer)


def changing_part(state: TrainState) -> TrainState:
    """Only what a step changes, which is also all that is saved."""
    return state.replace(frozen=None, objective=None)


def mirrored_param(
    params: Mapping[str, nnx.Param],
    path: KeyPath,
    leaf: jax.Array | jax.ShapeDtypeStruct,
    layout: Layout,
) -> nnx.Param | None:
    """The parameter whose value, gradient or moment is the leaf at `path` of a state, if any."""
    param = params.get(getattr(path[-1], "key", "")) if path else None
    if param is None or leaf.shape != tuple(map(layout.padded, param.declaration.axes)):
        return None
    return param


def pin_shardings(frozen: Model, tree: T) -> T:
    """Shard whatever mirrors a parameter like it, and replicate the rest.

    Left alone, jit puts fresh optimizer state on one device.
    """
    params = named_params(frozen)

    def pin(path: KeyPath, leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        param = mirrored_param(params, path, leaf, frozen.layout)
        return frozen.layout.store(leaf, () if param is None else param.declaration.axes)

    return jax.tree.map_with_path(pin, tree)


def refuse_float16(*dtype_names: str | None) -> None:
    if "float16" in dtype_names:
        raise JaxModelsError("In float16, small gradients vanish. Train in bfloat16 or float32.")


class _Arrays(NamedTuple):
    """The first fields of a `TrainState`."""

    trainable: Weights
    opt_state: optax.OptState
    step: jax.Array
    seed: jax.Array


def _initial_arrays(
    trainable: Weights, frozen: Model, optimizer: optax.GradientTransformation, seed: int
) -> _Arrays:
    # Copies, since a step consumes them.
    weights = {path: jnp.array(x, jnp.float32, copy=True) for path, x in trainable.items()}
    opt_state = on_stored_arrays(optimizer, weights, frozen).init(weights)
    return _Arrays(weights, opt_state, jnp.int32(0), jnp.uint32(seed))


def _compute_dtype(model: Model, dtype: DTypeLike | None) -> np.dtype:
    compute_dtype = model.dtype if dtype is None else float_dtype(dtype)
    refuse_float16(compute_dtype.name, getattr(model.config, "vision_dtype", None))
    return compute_dtype
