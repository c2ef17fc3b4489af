"""`jm.TrainState`: all that a training step reads and writes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx, struct
from jax.typing import DTypeLike

from jaxmodels.errors import JaxModelsError, require_seed
from jaxmodels.modeling.base import Model, require_weights
from jaxmodels.modeling.overrides import require_no_override
from jaxmodels.modeling.tasks import task_of
from jaxmodels.sharding.parameters import named_params
from jaxmodels.training.losses import require_fixed_reference, start_to_keep
from jaxmodels.training.objective import HEAD_LOSS, objective
from jaxmodels.training.optimizer import on_stored_arrays
from jaxmodels.training.precision import configured
from jaxmodels.training.trainable import Choice, join_trainable, split_trainable

T = TypeVar("T")


class TrainState(struct.PyTreeNode):
    """A model in training. `create` makes one, and `jm.train_step` makes the next.

    Attributes:
        trainable: Float32 arrays by their paths, padded, fused and stacked as on the devices.
        opt_state: The optimizer's state. What mirrors a weight is stored and sharded like it.
        step: How many updates have been made.
        frozen: The rest of the model.
    """

    trainable: dict[str, jax.Array]
    opt_state: Any
    step: jax.Array
    seed: jax.Array
    frozen: Any
    optimizer: Any = struct.field(pytree_node=False)
    loss: Any = HEAD_LOSS

    @classmethod
    def create(
        cls,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        train: Choice = None,
        dtype: DTypeLike | None = None,
        rematerialize: bool = False,
        seed: int = 0,
        loss: Callable | None = None,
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
        if loss is None:
            require_trainable(model)
        goal = objective(loss)
        require_seed(seed)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise JaxModelsError(
                f"optimizer must be optax's, like optax.adamw(1e-4), not {optimizer!r}."
            )
        trainable, frozen = split_trainable(configured(model, dtype, rematerialize), train)
        require_fixed_reference(loss, trainable)

        @jax.jit
        def start(trainable: dict[str, jax.Array]) -> tuple:
            # Copies, since a step consumes them.
            wide = {name: jnp.array(x, jnp.float32, copy=True) for name, x in trainable.items()}
            opt_state = on_stored_arrays(optimizer, wide, frozen).init(wide)
            return pin_shardings(frozen, (wide, opt_state, jnp.int32(0), jnp.uint32(seed)))

        with jax.set_mesh(None):
            if loss is not None:
                goal = goal.replace(start=start_to_keep(loss, trainable, frozen))
            return cls(*start(trainable), frozen, optimizer, goal)  # type: ignore[call-arg]

    @property
    def model(self) -> Any:
        """The model so far. It shares arrays with this state, which the next step consumes."""
        return join_trainable(self.trainable, self.frozen)


def changing(state: TrainState) -> TrainState:
    """Only what a step changes, which is also all that is saved."""
    return state.replace(frozen=None, loss=None)


def mirrored_param(params: dict[str, nnx.Param], path: tuple, leaf: Any, layout: Any) -> Any:
    """The parameter of which `leaf` is the value, the gradient or a moment. None if it isn't."""
    param = params.get(getattr(path[-1], "key", "")) if path else None
    same_shape = param is not None and leaf.shape == tuple(
        map(layout.padded, param.declaration.axes)
    )
    return param if same_shape else None


def pin_shardings(frozen: Model, tree: T) -> T:
    """Pin the shardings of `tree`. Left alone, jit puts fresh optimizer state on one device."""
    params, layout = named_params(frozen), frozen.layout

    def pin(path: tuple, leaf: jax.Array) -> jax.Array:
        param = mirrored_param(params, path, leaf := jnp.asarray(leaf), layout)
        return layout.store(leaf, () if param is None else param.declaration.axes)

    return jax.tree.map_with_path(pin, tree)


def require_trainable(model: Model) -> None:
    task_of(model)
    if hasattr(model, "head"):  # the loss then applies that itself, a piece at a time
        require_no_override(model)
