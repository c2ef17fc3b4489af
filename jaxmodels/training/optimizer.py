"""Running an optax optimizer as if on a checkpoint's tensors, so that no mesh changes its result.

The *stored arrays* are the weights as the devices hold them: padded, fused and stacked, and named
by their paths. The *tensors* are the same weights as `model.state_dict()` has them.

`on_stored_arrays` wraps an optimizer so that it takes the first and sees the second. Its state is
stored like the weights all the same: whatever mirrors a tensor lies fused, stacked and sharded as
that tensor does. An elementwise optimizer can't tell the two apart, and needs no wrapping.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeGuard

import jax
import jax.numpy as jnp
import optax

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.training.checkpoint_view import Arrays, CheckpointView
from jaxmodels.training.elementwise import Rule, elementwise_rules


class OnStoredArrays(optax.GradientTransformationExtraArgs):
    """An optimizer that takes the trainable arrays as they are on the devices."""

    @classmethod
    def of(cls, optimizer: optax.GradientTransformation) -> "OnStoredArrays":
        """Mark `optimizer` as one that needs no conversion."""
        init, update = optax.with_extra_args_support(optimizer)
        # An optimizer is a tuple, so without a new function, jit's cache would mistake the two.
        return cls(init, partial(update))


def on_stored_arrays(
    optimizer: optax.GradientTransformation, trainable: Arrays, frozen: Model
) -> OnStoredArrays:
    """What updates `trainable` as `optimizer` would update the checkpoint's tensors."""
    if isinstance(optimizer, OnStoredArrays):
        return optimizer
    view = CheckpointView(trainable, frozen)
    if _gives_the_same_on_stored_arrays(optimizer, trainable, view):
        return OnStoredArrays.of(optimizer)
    converting = _ConvertingOptimizer(optax.with_extra_args_support(optimizer), view)
    return OnStoredArrays(converting.init, converting.update)


def _gives_the_same_on_stored_arrays(
    optimizer: optax.GradientTransformation, trainable: Arrays, view: CheckpointView
) -> bool:
    """Whether it is elementwise, and treats each tensor as it does the array that holds it."""

    def rules(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Rule] | None:
        return elementwise_rules(optimizer, tuple(sorted(shapes.items())))

    try:
        by_path = rules({path: array.shape for path, array in trainable.items()})
    except Exception:  # it may rely on the checkpoint's names or shapes, in any way
        return False
    try:
        by_name = rules(view.shapes)
    except (ValueError, KeyError) as error:  # as for a mask that lists the paths
        if by_path is not None:
            return True
        raise JaxModelsError(
            "The optimizer is given each weight under its name and in its shape in "
            f"model.state_dict(), and failed on those: {error!s:.300}\n"
            "If it has a dict of labels or a mask, list those names in it, or make it a function."
        ) from error
    if by_path is None or by_name is None:
        return False
    return all(
        by_path[path] == rule for name, rule in by_name.items() for path in view.paths_of(name)
    )


def _require_checkpoint_names(
    optimizer: optax.GradientTransformationExtraArgs, view: CheckpointView
) -> None:
    """Refuse a mask that picks by a word such as `qkv_proj`, which only our paths have.

    Such a mask would silently pick nothing. To notice one, blank out the words of a path that its
    tensors' names lack. The optimizer then treats the path otherwise, and just like those names.
    """
    shapes = view.shapes
    names_by_path = defaultdict(list)
    for name in shapes:
        for path in view.params_of(name):
            names_by_path[path].append(name)
    for path, names in names_by_path.items():
        shared_words = {word for name in names for word in name.split(".")}
        blanked = ".".join(word if word in shared_words else "_" for word in path.split("."))
        if blanked == path:
            continue
        update_of = partial(_traced_update, optimizer, shapes[names[0]])
        blanked_update = update_of(blanked)
        if update_of(path) == blanked_update:
            continue
        if all(update_of(name) == blanked_update for name in names):
            raise JaxModelsError(
                f"The optimizer's mask or labels go by a part of {path} that it will never see. "
                f"It is given each weight under its name in model.state_dict(), here {names[0]}. "
                "Go by those names."
            )


def _traced_update(
    optimizer: optax.GradientTransformationExtraArgs, shape: tuple[int, ...], name: str
) -> str | None:
    """The jaxpr of its update for a lone weight of this name, or None if it can't take one."""

    def update(weights: Arrays) -> optax.Updates:
        return optimizer.update(weights, optimizer.init(weights), weights, value=1.0)[0]

    try:
        return str(jax.make_jaxpr(update)({name: jax.ShapeDtypeStruct(shape, jnp.float32)}))
    except Exception:  # a user's function may look for other weights in any way
        return None


class _ConvertingOptimizer:
    """Converts the weights, the gradients and the state around each call of an optimizer."""

    def __init__(
        self, optimizer: optax.GradientTransformationExtraArgs, view: CheckpointView
    ) -> None:
        self.optimizer = optimizer
        self.view = view
        self.shapes = view.shapes

    def init(self, params: Arrays) -> optax.OptState:
        _require_checkpoint_names(self.optimizer, self.view)
        return self._state_to_stored(self.optimizer.init(self.view.to_tensors(params)))

    def update(
        self,
        grads: Arrays,
        state: optax.OptState,
        params: Arrays,
        *,
        value: jax.Array,
        grad: Arrays,
        value_fn: Callable[[Arrays], jax.Array],
    ) -> tuple[Arrays, optax.OptState]:
        view = self.view
        tensors = view.to_tensors(params)
        updates, state = self.optimizer.update(
            view.to_tensors(grads),
            self._state_to_tensors(state, like=jax.eval_shape(self.optimizer.init, tensors)),
            tensors,
            value=value,
            grad=view.to_tensors(grad),
            value_fn=lambda tensors: value_fn(view.to_stored(tensors)),
        )
        return view.to_stored(updates), self._state_to_stored(state)

    def _state_to_stored(self, state: optax.OptState) -> optax.OptState:
        """What doesn't mirror its tensor, such as Adafactor's row sums, keeps its shape."""

        def convert(node: object) -> object:
            if not self._is_keyed_by_tensor(node):
                return node
            mirrors = {}
            others = {}
            for name, value in node.items():
                if self._mirrors(name, value):
                    mirrors[name] = value
                else:
                    others[self.view.first_part(name)] = value
            return others | self.view.to_stored(mirrors)

        return jax.tree.map(convert, state, is_leaf=self._is_keyed_by_tensor)

    def _state_to_tensors(self, state: optax.OptState, like: optax.OptState) -> optax.OptState:
        """`like` has the shapes of the state that the optimizer makes for the tensors."""

        def convert(wanted: object, stored: Arrays) -> object:
            if not self._is_keyed_by_tensor(wanted):
                return stored
            mirrors = {name for name, value in wanted.items() if self._mirrors(name, value)}
            paths = {path for name in mirrors for path in self.view.paths_of(name)}
            tensors = self.view.to_tensors({path: stored[path] for path in paths})
            converted = {}
            for name, value in wanted.items():
                if name in mirrors:
                    converted[name] = tensors[name].astype(value.dtype)
                else:
                    converted[name] = stored[self.view.first_part(name)]
            return converted

        return jax.tree.map(convert, like, state, is_leaf=self._is_keyed_by_tensor)

    def _is_keyed_by_tensor(self, node: object) -> TypeGuard[Arrays]:
        """Whether this part of an optimizer's state has an entry for each tensor, as moments do."""
        return isinstance(node, dict) and node.keys() == self.shapes.keys()

    def _mirrors(self, name: str, value: object) -> bool:
        return (
            isinstance(value, jax.Array | jax.ShapeDtypeStruct)
            and value.shape == self.shapes[name]
            and jnp.issubdtype(value.dtype, jnp.floating)
        )
