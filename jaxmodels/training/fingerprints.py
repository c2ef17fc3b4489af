"""Short digests of a user's loss or optimizer, by which a resumed run knows them again.

A function is its code and the values that it is bound to. Where it was defined doesn't count, nor
do its comments, nor the mesh and dtype of a model that it holds.

The digests are saved with each training state. So any change to what is described here, or to its
order, keeps the runs that users have saved from resuming.
"""

import dataclasses
import dis
import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxmodels.lora.adapt import lora_modules, without_lora
from jaxmodels.modeling.base import Model, file_tensors
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.tensors import Tensor, to_tensors

# Their functions go by name, so that an upgrade doesn't make a loss another.
_LIBRARIES = ("jaxmodels", "jax", "flax", "optax", "numpy")
_LEARNING_RATES = ("learning_rate", "step_size", "step_size_fn")  # as optax's closures call them


def loss_fingerprint(loss: Callable[..., object]) -> str:
    function = loss.func if isinstance(loss, partial) else loss
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name} #{_digest(_Describer().describe(loss))}"


def optimizer_fingerprint(optimizer: optax.GradientTransformation) -> str:
    """Of all but its learning rate, which a resumed run may change."""
    return f"your own #{_digest(_Describer(_LEARNING_RATES).describe(optimizer))}"


def weights_checksum(model: Model) -> int:
    """Of every weight under its name in files, so that neither the mesh nor the layout counts."""
    tensors = file_tensors(without_lora(model))
    by_path = to_tensors(model)
    for module in lora_modules(model):
        # A new adapter adds nothing yet, and its random half may round otherwise on other devices.
        if by_path[f"{module}.lora_B"].read().any():
            prefix = f"{module}.lora_"
            tensors |= {path: tensor for path, tensor in by_path.items() if path.startswith(prefix)}
    return tensors_checksum(tensors)


def tensors_checksum(tensors: Mapping[str, Tensor]) -> int:
    """As bfloat16, so that the dtype that they were loaded in doesn't count."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].read().astype(jnp.bfloat16).tobytes(), checksum)
    return checksum


def _digest(description: object) -> str:
    return f"{zlib.crc32(repr(description).encode()):08x}"


class _Describer:
    """Turns a value into nested lists of plain values, which are the same in every process."""

    def __init__(self, ignored_names: Collection[str] = ()) -> None:
        self.ignored_names = ignored_names
        self.enclosing: list[int] = []  # the ids of what is being described, to stop at a cycle

    def describe(self, value: object) -> object:
        if id(value) in self.enclosing:
            return "itself"
        self.enclosing.append(id(value))
        try:
            return self._describe(value)
        finally:
            self.enclosing.pop()

    def _describe(self, value: object) -> object:
        match value:
            case None | str() | bytes() | Number() | Enum() | np.dtype() | slice():
                return repr(value)
            case Model():
                return weights_checksum(value)
            case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                return self.describe(jax.random.key_data(value))
            case np.ndarray() if value.dtype == object:  # its bytes are addresses
                return self.describe(value.tolist())
            case jax.Array() | np.ndarray():
                return [value.shape, zlib.crc32(np.asarray(to_host(value)).tobytes())]
            case Mapping():
                return self._by_name(value)
            case list() | tuple():
                return [self.describe(item) for item in value]
            case set() | frozenset():
                return sorted(repr(self.describe(item)) for item in value)
            case partial():
                return self._partial(value)
            case MethodType():
                return self._method(value.__func__, value.__self__)
            case FunctionType():
                return self._function(value)
            case CodeType():
                return self._code(value)
            case type() | ModuleType():
                return value.__name__
            case _:
                return self._instance(value)

    def _instance(self, value: object) -> object:
        """An object of any other class. If nothing is known of that, only its name counts."""
        if wrapped := getattr(value, "__wrapped__", None):  # as by jax.jit
            return self.describe(wrapped)
        if isinstance(value, nnx.Variable):
            return self.describe(value.get_value())
        if callable(value) and inspect.isfunction(type(value).__call__):
            return self._method(type(value).__call__, value)
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return self._by_name({field.name: getattr(value, field.name) for field in fields})
        return type(value).__name__

    def _by_name(self, values: Mapping[str, object]) -> list[tuple[str, object]]:
        names = sorted((name for name in values if name not in self.ignored_names), key=str)
        return [(str(name), self.describe(values[name])) for name in names]

    def _partial(self, bound: partial[object]) -> object:
        if not (bound.args or bound.keywords):
            return self.describe(bound.func)
        readers = _reachable_functions(bound.func)
        args = [_relevant_part(readers, value) for value in bound.args]
        keywords = {name: _relevant_part(readers, value) for name, value in bound.keywords.items()}
        return self.describe([bound.func, args, keywords])

    def _method(self, function: Callable[..., object], instance: object) -> object:
        readers = _reachable_functions(function, type(instance))
        return self.describe([function, readers[1:], _relevant_part(readers, instance)])

    def _function(self, function: FunctionType) -> object:
        closure = _closure_of(function)
        package = str(function.__module__).partition(".")[0]
        if package in _LIBRARIES:
            # optax keeps an optimizer's settings in closures, as a decorator does what it wraps.
            has_settings = package == "optax" or "__wrapped__" in vars(function)
            return [function.__qualname__, self._by_name(closure if has_settings else {})]

        readers = _reachable_functions(function)
        outer_values = _globals_of(function) | closure
        used = {name: _relevant_part(readers, value) for name, value in outer_values.items()}
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self.describe([function.__code__, used, *defaults])

    def _code(self, code: CodeType) -> object:
        return self.describe([code.co_code, code.co_names, code.co_consts])


def _closure_of(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable hasn't been assigned yet
            values[name] = cell.cell_contents
    return values


def _globals_of(function: FunctionType) -> dict[str, object]:
    """The values of the globals that it reads. A function from another module goes by its name."""
    values = {}
    for name in function.__globals__.keys() & set(_globals_in(function.__code__)):
        value = function.__globals__[name]
        is_imported = inspect.isfunction(value) and value.__module__ != function.__module__
        values[name] = value.__qualname__ if is_imported else value
    return values


def _reachable_functions(
    function: Callable[..., object], owner: type | None = None
) -> list[FunctionType]:
    """`function`, and the functions of its module and methods of `owner` that it leads to."""
    functions = [function] if isinstance(function, FunctionType) else []
    for caller in functions:  # which grows meanwhile
        helpers = [caller.__globals__.get(name) for name in _globals_in(caller.__code__)]
        helpers += [getattr(owner, name, None) for name in _names_in(caller.__code__)]
        for helper in helpers:
            if not isinstance(helper, FunctionType) or helper in functions:
                continue
            if helper.__module__ == function.__module__:
                functions.append(helper)
    return functions


def _relevant_part(functions: list[FunctionType], value: object) -> object:
    """What counts of `value`, which `functions` can read.

    Of a script's dict or namespace of options, only the entries that they name count, since the
    others may be ones that a resumed run can change. A list that they append to is only a log.
    """
    names = {name for function in functions for name in _names_in(function.__code__)}
    if isinstance(value, list) and "append" in names:
        return None
    if isinstance(value, Mapping):
        return {name: value[name] for name in value if name in names} or value
    if isinstance(value, Model | ModuleType | type | FunctionType | partial | tuple | jax.Array):
        return value
    attributes = getattr(value, "__dict__", {})
    return {name: attributes[name] for name in attributes if name in names} or value


def _globals_in(code: CodeType) -> Iterator[str]:
    """The globals that it reads. Not attributes and keys, whose names a script may reuse."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals, attributes and strings that it mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
