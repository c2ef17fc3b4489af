"""`Model`, the base of every model: a config, a place on a mesh, and weights.

A family's class sets the class attributes, and creates its modules in `declare`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmodels.display import Displayed, Table
from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.layers.serialized.swapping import plain_layers
from jaxmodels.layers.stack.base import BlockStack
from jaxmodels.layers.stack.pipeline import pipelined, require_stages
from jaxmodels.modeling.checks import require_not_donated
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.file_layout import file_layout
from jaxmodels.modeling.frozen_json import FrozenJson
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.side_files import SideFile, SideFiles
from jaxmodels.modeling.summary import summary
from jaxmodels.modeling.tasks import Batch, Task
from jaxmodels.sharding.axes import AnyMesh, Rules
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Builder, find_nodes, map_nodes, named_params
from jaxmodels.sharding.tensors import Tensor, commonest_dtype, to_tensors

GENERATION_CONFIG = "generation_config.json"
DTYPES = ("float32", "bfloat16", "float16")

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound="Model")


def float_dtype(dtype: DTypeLike, what: str = "dtype") -> np.dtype:
    """One of the dtypes that models compute in, from its name or its JAX or NumPy type."""
    try:
        name = "None" if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise JaxModelsError(unknown(what, name, DTYPES))
    return jnp.dtype(name)


class Preset(NamedTuple):
    """A well-known model's sizes, which `jm.plan` takes by name."""

    name: str
    config: Config
    dtype: str
    aliases: str = ""  # a pattern for its other names, in lower case


class Model(Displayed, nnx.Module, Generic[C]):
    """A pure module: a pytree of weights whose call changes nothing."""

    # What a family's class may set.
    config_class: ClassVar[type[Config]] = Config
    checkpoint_names: ClassVar[CheckpointNames] = CheckpointNames()
    task: ClassVar[Task | None] = None  # what its head predicts. A bare model has none
    main_input_name: ClassVar[str] = "input_ids"
    input_names: ClassVar[tuple[str, ...]] = ()  # that a batch may have beside that
    presets: ClassVar[tuple[Preset, ...]] = ()
    training_defaults: ClassVar[Mapping[str, float]] = {}  # where its authors' recipe differs
    file_hints: ClassVar[Mapping[str, str]] = {}  # what to say of a file, by the end of its name
    side_file_names: ClassVar[tuple[str, ...]] = ()  # JSON files to read into `side_files`

    # The paths of the modules that a loaded LoRA adapter replaced whole, as peft calls them.
    modules_to_save: tuple[str, ...] = ()

    def __init__(
        self,
        config: C,
        *,
        rngs: nnx.Rngs | None,
        mesh: AnyMesh | None = None,
        rules: Rules | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        """Build the model with random weights, already sharded over `mesh`.

        With `rngs=None` it is abstract: it holds shapes and shardings, takes no memory, and can
        be traced and compiled but not run.
        """
        if not isinstance(config, self.config_class):
            name = f"jm.{self.config_class.__name__}"
            raise JaxModelsError(
                f"config must be a {name}. {name}.from_dict makes one from a config.json."
            )
        if not isinstance(rngs, nnx.Rngs | None):
            raise JaxModelsError("rngs must be nnx.Rngs(seed), or None for an abstract model.")
        self.config = config
        self.mesh = mesh
        self.rules = Rules() if rules is None else rules
        self.dtype = float_dtype(dtype)
        heads_in_a_group = config.num_attention_heads // config.num_key_value_heads
        self.layout = Layout.resolve(mesh, self.rules, config.num_key_value_heads, heads_in_a_group)
        self._side_files = SideFiles()
        self.declare(Builder(self.layout, self.dtype, rngs, config.initializer_range))
        self._check_declared()
        _require_enough_layers_and_experts(self)
        if self.layout.shards("stage") > 1:
            self._pipeline_the_blocks()

    def _pipeline_the_blocks(self) -> None:
        """Replace each stack of blocks, however deep within an attribute, with a pipeline."""
        for name, value in list(vars(self).items()):
            if find_nodes(value, BlockStack):
                setattr(self, name, map_nodes(lambda _, stack: pipelined(stack), value, BlockStack))

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(getattr(type(self), name, None), property):
            # Call just the setter. Flax would also add the property's name to the pytree structure.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def declare(self, make: Builder) -> None:
        """Create the sub-modules. Each takes `make`, which places its parameters on the mesh."""
        raise NotImplementedError

    def _check_declared(self) -> None:
        """Raise now for what `declare` left out, which would otherwise fail far from its cause."""

    def nested(self, cls: type[M], make: Builder, config: Config) -> M:
        """Build another model to be a part of this one, with the same mesh, rules and dtype."""
        return cls(config, rngs=make.rngs, mesh=self.mesh, rules=self.rules, dtype=self.dtype)

    def check_batch(self, batch: Batch) -> dict[str, Any]:
        """The inputs in a training batch, as checked arrays."""
        raise NotImplementedError

    @property
    def side_files(self) -> Mapping[str, SideFile]:
        """The checkpoint's other files, by name. They are saved with it."""
        return self._side_files

    @side_files.setter
    def side_files(self, files: Mapping[str, SideFile]) -> None:
        self._side_files = SideFiles(files)

    @property
    def generation_config(self) -> Mapping[str, Json]:
        """The checkpoint's generation_config.json. Assign a new dict to change it."""
        return FrozenJson(self.side_files.get(GENERATION_CONFIG))

    @generation_config.setter
    def generation_config(self, entries: Mapping[str, Json]) -> None:
        if not isinstance(entries, Mapping):
            raise JaxModelsError("generation_config takes a dict, such as config.to_diff_dict().")
        self.side_files = {**self.side_files, GENERATION_CONFIG: dict(entries)}

    @property
    def is_abstract(self) -> bool:
        """Whether it has only the shapes of its weights."""
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(self))

    def num_parameters(self) -> int:
        """The number of weights, without padding or stored statistics."""
        variables = named_params(self).values()
        return sum(param.declaration.size for param in variables if isinstance(param, nnx.Param))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies of the weights, with transformers' names and shapes.

        A gradient has the model's type, so this reads gradients too.
        """
        require_weights(self)
        return {name: tensor.read() for name, tensor in file_tensors(self).items()}

    def _tables(self) -> list[Table]:
        return [summary(self)]


def _require_enough_layers_and_experts(model: Model) -> None:
    """Refuse a mesh whose `pp` or `ep` axis this model has nothing to spread over."""
    require_stages(model.config.num_hidden_layers, model.layout.shards("stage"))
    ep = model.layout.shards("expert")
    if ep > 1 and not any("expert" in param.axes for param in named_params(model).values()):
        raise JaxModelsError(
            f"ep={ep} spreads experts, and this {type(model).__name__} has none. On the same "
            f"devices, use ep=1 and {ep} times the dp, fsdp or tp."
        )


def names_in_files(model: Model, *, is_quantized: bool = False) -> CheckpointNames:
    """Those that the model and its adapters are saved under."""
    names = model.checkpoint_names.to_write(model.config)
    if is_quantized and names.when_quantized is not None:
        names = names.when_quantized
    return names.within(model.config.composite)


def file_tensors(model: Model, composite: Composite | None = None) -> dict[str, Tensor]:
    """The model's tensors under the names that its own checkpoint, or a `composite`, gives them."""
    model = plain_layers(model)
    layout = file_layout(model, model.checkpoint_names.to_write(model.config).within(composite))
    tensors = to_tensors(model)
    return {name: file_tensor.join(tensors) for name, file_tensor in layout.items()}


def main_dtype(names: CheckpointNames, tensors: Mapping[str, Tensor]) -> np.dtype:
    """The dtype of the model that has these tensors."""
    in_models_dtype = {name: tensors[name] for name in tensors if not names.has_own_dtype(name)}
    return commonest_dtype(in_models_dtype)


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise JaxModelsError(f"Expected a model from jm.load, not a {type(model).__name__}.")


def require_attributes(model: Model, base: type, *names: str) -> None:
    missing = [f"self.{name}" for name in names if not hasattr(model, name)]
    if missing:
        raise JaxModelsError(
            f"{type(model).__name__}.declare must set {' and '.join(missing)}. "
            f"help(jm.{base.__name__}) says what each is."
        )


def require_weights(model: Model) -> None:
    require_model(model)
    weights = jax.tree.leaves(model)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in weights):
        raise JaxModelsError(
            "This model is abstract: it has shapes but no weights. "
            "Load one with jm.load, or build it with rngs=nnx.Rngs(seed)."
        )
    require_not_donated("This model's weights", weights)
