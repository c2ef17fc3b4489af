"""A user's own loss: a function of `(model, batch, key)`, given as `loss=`."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef

from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.data.dataset import Batching
from jaxmodels.data.examples import ExampleMaker
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.dropout import Key
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import Batch
from jaxmodels.training.objectives.base import LossSums, Objective, RowMask
from jaxmodels.training.objectives.reference import Reference, using_default_reference
from jaxmodels.training.trainable import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# It returns (losses, weights) or (losses, weights, metrics), which is checked when it is traced.
LossFunction = Callable[..., object]

_RESERVED_METRICS = ("loss", "grad_norm", "finite", "step")


class BoundFunction(struct.PyTreeNode):
    """A `functools.partial` as a pytree, so that a model or array bound to it isn't compiled in.

    The leaves of the bound arguments are in `arrays` or in `constants`, with None in the other.
    """

    arrays: tuple[jax.Array | np.ndarray | None, ...]
    constants: tuple[Hashable, ...] = struct.field(pytree_node=False)
    structure: PyTreeDef = struct.field(pytree_node=False)
    function: LossFunction = struct.field(pytree_node=False)

    @classmethod
    def of(cls, bound: partial[object]) -> Self:
        leaves, structure = jax.tree.flatten((bound.args, bound.keywords))
        arrays = tuple(leaf if _is_array(leaf) else None for leaf in leaves)
        constants = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return cls(arrays, constants, structure, bound.func)

    def __call__(self, *more_args: object) -> object:
        pairs = zip(self.arrays, self.constants, strict=True)
        leaves = [constant if array is None else array for array, constant in pairs]
        args, keywords = self.structure.unflatten(leaves)
        return self.function(*args, *more_args, **keywords)


class CustomLoss(Objective):
    """The objective for a user's function.

    That function gets no row mask and may compare rows, so it is never given a filler row.
    """

    compares_rows: ClassVar[bool] = True

    function: BoundFunction
    reference: Reference  # in case the function calls one of our losses, such as `dpo_loss`
    # The objective that the rows would have had, which still makes their examples. It is None in
    # a user's own loop, which has batches and no rows.
    replaced: Objective | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(cls, loss: LossFunction, rules: RunRules, replaced: Objective | None = None) -> Self:
        bound = loss if isinstance(loss, partial) else partial(loss)
        has_reference = bound.keywords.get("reference") is not None
        keeps_lora = not (has_reference or rules.reference_has_no_lora)
        return cls(BoundFunction.of(bound), Reference(keeps_lora=keeps_lora), replaced)

    def prepared(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> Model:
        return self._of_the_rows.prepared(model, tokenizer)

    def example_maker(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> ExampleMaker:
        maker = self._of_the_rows.example_maker(model, tokenizer, max_length, now)
        maker.hands_on_columns = True
        return maker

    def batching(self, model: Model, tokens: TokenFile, requested: Batching) -> Batching:
        collate = self._of_the_rows.collate_for_own_loss(model)
        return replace(requested, filler=False, collate=collate)

    def start(self, model: Model, trainable: Weights, frozen: Model) -> Self:
        return self.replace(reference=self.reference.remembering_lora(trainable, frozen))

    def sums(self, model: Model, batch: Batch, row_mask: RowMask, key: Key) -> LossSums:
        with using_default_reference(self.reference.of(model)):
            result = self._call(model, batch, key)
        losses, weights, metrics = _checked_result(result, rows=len(row_mask))
        return LossSums.weighted(losses, weights, metrics, row_mask)

    def _call(self, model: Model, batch: Batch, key: Key) -> object:
        try:
            return self.function(model, dict(batch), key)
        except KeyError as error:
            if self.replaced is not None:
                error.add_note(
                    f"The batch has {', '.join(sorted(batch))}. A column is among those only if "
                    "every row has a number for it, or a list of numbers of one shape."
                )
            raise

    @property
    def _of_the_rows(self) -> Objective:
        assert self.replaced is not None
        return self.replaced


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _checked_result(result: object, rows: int) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    malformed = JaxModelsError(
        "A loss must return (losses, weights), or those and a dict of metrics: arrays of one "
        "shape, with a value for each row or each token. Leave the mean to the step, which takes "
        "it over all devices and microbatches."
    )
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise malformed
    losses, weights = result[:2]
    metrics = result[2] if len(result) == 3 else {}
    shapes = {jnp.shape(array) for array in jax.tree.leaves(result)}
    if not isinstance(metrics, dict) or len(shapes) != 1 or shapes.pop()[:1] != (rows,):
        raise malformed
    for name in metrics:
        if name in _RESERVED_METRICS:
            raise JaxModelsError(f"A loss's metric can't be called {name!r}.")
    return losses, jnp.asarray(weights), metrics
