"""Carrying what a module sows out of the transformations that it runs under.

`jax.jit`, a scan and rematerialization each call a copy of a module, so `Module.sow` writes to the
copy. The transformed function returns `sown_in(copy)`, and its caller passes that to `keep_sown`.
"""

from collections.abc import Hashable
from contextlib import suppress

from flax import nnx
from flax.errors import TraceContextError

from jaxmodels.layers.linear import Linear
from jaxmodels.sharding.parameters import find_nodes

Sown = dict[str, nnx.Variable]  # by dotted path


class ForTheStack(nnx.Variable):
    """A value that a layer leaves in an attribute, for the stack to collect after its block."""


class AttentionWeights(ForTheStack):
    """Of shape (batch, seq, heads, keys), when the context asks for `output_attentions`."""


class CrossAttentionWeights(ForTheStack):
    """The same, where the keys are an encoder's."""


class ChosenExperts(ForTheStack):
    """Of shape (batch, seq, top_k), when the context asks for `output_router_logits`."""


class SharedKeys(ForTheStack):
    """A dict from a name to the `VisibleKeys` that later blocks may read under that name."""


def sown_in(module: nnx.Module) -> Sown:
    """The variables that aren't weights: those of `nnx.capture`, and any that `sow` has added."""
    return {
        path: variable
        for path, variable in find_nodes(module, nnx.Variable).items()
        if not isinstance(variable, nnx.Param | ForTheStack)
        and not hasattr(variable, "declaration")
    }


def keep_sown(module: nnx.Module, sown: Sown) -> None:
    """Give `module` the values that a copy of it has sown."""
    if not sown:
        return
    variables = sown_in(module)
    submodules = {".".join(map(str, path)): node for path, node in nnx.iter_modules(module)}
    # If a jitted function has only closed over the module, no value can leave it this way.
    with suppress(TraceContextError):
        for path, variable in sown.items():
            owner = path
            while owner not in submodules:
                owner = owner.rpartition(".")[0]
            if isinstance(submodules[owner], nnx.List):
                continue  # Flax 0.12.8 can't sort a list's own captures among its numbered items
            if path in variables:
                variables[path].set_value(variable.get_value())
            elif path.rpartition(".")[0] == owner:  # a shared module is listed under one path
                setattr(submodules[owner], path.rpartition(".")[2], variable)


def method_version() -> Hashable:
    """A static argument that changes while Flax has wrapped methods to capture their outputs.

    Without it, a jitted function would go on using its trace of the methods as they were.
    """
    return Linear.__call__
