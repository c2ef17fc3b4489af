"""Shared keys in a pipeline, where the layers that read them may be on later stages.

The slot of the layer that shares them is on every stage, with its cache, and is empty on all but
one. So each microbatch's new keys travel with it, and the empty slots of the later stages store
those in place of their own. A reader then finds them on its own stage, in no further memory.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import KeyValues, VisibleKeys
from jaxmodels.layers.context import RelayedKeys
from jaxmodels.layers.stack.base import StoredBlock
from jaxmodels.layers.state.per_token import SharedTokenState, TokenState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, Name
from jaxmodels.sharding.parameters import find_nodes
from jaxmodels.sharding.tokens import sequence_name

InTransit = dict[str, KeyValues]  # by their shared names, with a leading axis of stages
HandOn = Callable[[jax.Array, Sequence[Name]], jax.Array]  # to the next stage, given its axes


class _Source(NamedTuple):
    state: TokenState
    stage: int


@dataclass(frozen=True)
class KeyRelay:
    """For the shared keys that a later stage reads. Most models have none."""

    layout: Layout
    sources: Mapping[str, _Source]

    @classmethod
    def of(cls, layout: Layout, slots: Sequence[StoredBlock]) -> Self:
        """It raises if a reader's slot comes before that of its keys."""
        shared: dict[str, _Source] = {}
        relayed = {}
        for slot in slots:
            stages = [place[-1] for place in slot.layers.places.values()]
            for reader in find_nodes(slot.module, SharedTokenState).values():
                if reader.name not in shared or min(stages) < shared[reader.name].stage:
                    raise JaxModelsError(
                        f"Under pp, a layer would read the keys that are shared as {reader.name!r} "
                        "before its stage has them. Put the layers that read keys after all "
                        "others, or use pp=1."
                    )
                if max(stages) > shared[reader.name].stage:
                    relayed[reader.name] = shared[reader.name]
            for state in find_nodes(slot.module, TokenState).values():
                if state.shared_as is not None:
                    shared[state.shared_as] = _Source(state, min(stages))
        return cls(layout, relayed)

    def zeros(self, x: jax.Array) -> InTransit:
        """Before the first tick, for an `x` of (stages, rows, seq, width)."""
        stages, rows, seq, _ = x.shape

        def array(state: TokenState, channels: int) -> jax.Array:
            kv_heads = self.layout.padded(Axis("kv_heads", state.kv_heads))
            return self._pinned(jnp.zeros((stages, rows, kv_heads, seq, channels), x.dtype))

        return {
            name: KeyValues(array(state, state.key_dim), array(state, state.value_dim))
            for name, (state, _) in self.sources.items()
        }

    def received(
        self, sent: InTransit, stages: jax.Array, hand_on: HandOn
    ) -> dict[str, RelayedKeys] | None:
        """What the stages, whose numbers are `stages`, get of what was `sent` a tick ago."""
        arrived = jax.tree.map(lambda array: hand_on(array, self._axes(array)), sent)
        return {
            name: RelayedKeys(arrived[name], stages > source.stage)
            for name, source in self.sources.items()
        } or None

    def to_send(self, shared: Mapping[str, VisibleKeys] | None, dtype: jnp.dtype) -> InTransit:
        """From all that the stages' slots have `shared` in this tick."""
        new = {name: keys.new for name, keys in (shared or {}).items() if name in self.sources}
        return jax.tree.map(lambda array: self._pinned(array.astype(dtype)), new)

    def _axes(self, array: jax.Array) -> tuple[Name, ...]:
        return "stage", "batch", "kv_heads", sequence_name(self.layout, array.shape[3])

    def _pinned(self, array: jax.Array) -> jax.Array:
        return self.layout.constrain(array, *self._axes(array))
