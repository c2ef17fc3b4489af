"""The arrays that an engine's programs run with: a model's leaves, with any adapters joined in."""

import weakref
from collections.abc import Mapping

import jax
import numpy as np

from jaxmodels.engine.adapters import OfferedAdapter, adapted_model
from jaxmodels.engine.encoding import source_lengths
from jaxmodels.engine.programs import Leaves, Structure
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.exactness import may_round_activations
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.modeling.checks import require_not_donated
from jaxmodels.modeling.decoder import stable_length, state_specs
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.huge_pages import move_to_huge_pages
from jaxmodels.sharding.parameters import copied


class Weights:
    """`hold` them before running any program, and `drop` them while there is nothing to run."""

    def __init__(self, model: CausalLM, adapters: Mapping[str, OfferedAdapter]) -> None:
        self.model = model
        self.leaves: Leaves = []
        self.head_leaves: Leaves = []
        # Which ranks of the joined LoRA each adapter owns, and each one's row in that table.
        self.adapter_ranks: np.ndarray | None = None
        self.adapter_rows = {name: row for row, name in enumerate([None, *adapters])}
        self._adapters = adapters
        self._are_settled = False
        self._is_quantized = bool(schemes_of(model))
        self._rounds: bool | None = None
        leaves, structure = jax.tree.flatten(model)
        self._model_structure: Structure = structure
        self._bare_structure: Structure = jax.tree.structure(_without_generation_config(model))
        self._take(leaves, self._bare_structure)  # now, to refuse an adapter that doesn't fit
        self.drop()

    def hold(self) -> bool:
        """Take the model's arrays. Returns whether `nnx.update` has changed any since last time."""
        leaves, structure = jax.tree.flatten(self.model)
        bare_structure = self._bare_structure
        if structure != self._model_structure:
            bare_structure = jax.tree.structure(_without_generation_config(self.model))
        has_changed = bare_structure != self._bare_structure or any(
            old() is not new for old, new in zip(self._model_leaves, leaves, strict=True)
        )
        if has_changed or not self.leaves:
            self._take(leaves, bare_structure)
        self._model_structure = structure
        self._bare_structure = bare_structure
        self.require_usable()
        self._are_settled &= not has_changed
        return has_changed

    def rounding_has_changed(self) -> bool:
        """Since the last call, as `jm.exact_activations` begins or ends. A cache is then stale."""
        before, self._rounds = self._rounds, self._is_quantized and may_round_activations()
        return before is not None and before != self._rounds

    def settle(self) -> None:
        """Have them where decoding reads them fastest. A first token shouldn't wait for this."""
        if not self._are_settled and platform_of(self.model.layout).shares_host_memory:
            move_to_huge_pages(leaf for leaf in self.leaves if isinstance(leaf, jax.Array))
        self._are_settled = True

    def drop(self) -> None:
        """So that arrays which the model has replaced can be freed."""
        if not self._adapters:  # joining those again would take time
            self.leaves = []
            self.head_leaves = []

    def require_usable(self) -> None:
        deleted = [leaf for leaf in self.leaves if leaf.is_deleted()]
        require_not_donated("This model's weights", deleted)

    def _take(self, leaves: Leaves, structure: Structure) -> None:
        require_not_donated("This model's weights", leaves)
        model_leaves, head = leaves, self.model.head
        if self._adapters:
            adapted, self.adapter_ranks = adapted_model(self.model, self._adapters)
            leaves, structure = jax.tree.flatten(_without_generation_config(adapted))
            head = adapted.head
        self.leaves, self.structure = leaves, structure
        self.head_leaves, self.head_structure = jax.tree.flatten(head)
        self._model_leaves = [weakref.ref(leaf) for leaf in model_leaves]


def _without_generation_config(model: CausalLM) -> CausalLM:
    """That is part of a model's structure, but a change to it must not compile anything."""
    bare = copied(model)
    bare.generation_config = {}
    return bare


def require_same_architecture(old: CausalLM, new: CausalLM) -> None:
    """In all that an engine's cache and its requests were sized or checked for."""

    def describe(model: CausalLM) -> dict[str, object]:
        return {
            "mesh or rules": model.layout,
            "dtype": model.dtype,
            "vocabulary": model.config.vocab_size,
            "context length": (context_length(model), stable_length(model.model)),
            "kinds of input": (isinstance(model, VisionLanguageModel), source_lengths(model)),
            "layers, or scan_layers": state_specs(model.model),
        }

    expected, actual = describe(old), describe(new)
    for name in expected:
        if actual[name] != expected[name]:
            raise JaxModelsError(
                f"The new model differs from the engine's in its {name}. Load it as that one was "
                "loaded, or make a new engine."
            )
