"""`jm.register`, and which class serves each name in a config.json."""

import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.classifier import DecoderClassifier, classifier_class, classifier_name
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.decoder import CausalLM, Decoder
from jaxmodels.modeling.overrides import is_ours, overrides_its_call
from jaxmodels.modeling.tasks import Task

T = TypeVar("T", bound=type[Model])

# For each model_type, its classes by their names in `architectures`. The first is the default.
_CLASSES: dict[str, dict[str, type[Model]]] = {}


def register(cls: T, *, model_type: str | None = None, architecture: str | None = None) -> T:
    """Make a model class known, so that checkpoints load by name and save under that name.

    It returns the class, and so also serves as a decorator. A `jm.Decoder` also gets a sequence
    classifier, which for "MyModel" is "MyForSequenceClassification".

    Args:
        cls: A model class with a `config_class`, such as a subclass of `jm.CausalLM`.
        model_type: In config.json. By default, that of its `config_class`.
        architecture: In config.json's `architectures`. By default, the name of the class.
    """
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise JaxModelsError(f"Expected a model class, such as a jm.CausalLM's, not {cls!r:.60}.")
    if cls.config_class is Config:
        raise JaxModelsError(
            f"{cls.__name__} needs a config_class to read its config.json, such as a subclass of "
            "jm.DecoderConfig."
        )
    model_type = model_type or getattr(cls.config_class, "model_type", None)
    if not isinstance(model_type, str):
        raise JaxModelsError(
            f"Give {cls.config_class.__name__} a default model_type, as its config.json states it."
        )
    name = architecture or cls.__name__
    classes = (_CLASSES if is_ours(cls) else registered()).setdefault(model_type, {})
    # A user's own may be replaced, since notebooks run a cell more than once.
    if is_ours(classes.get(name, object)) and classes[name] is not cls:
        raise JaxModelsError(
            f"{name} is built in for model_type {model_type!r}. Give your class another name."
        )
    classes[name] = cls
    if issubclass(cls, Decoder):
        known = classes.get(head := classifier_name(name))
        if known is None or (issubclass(known, DecoderClassifier) and not is_ours(known)):
            classes[head] = classifier_class(cls)
    return cls


@cache
def registered() -> dict[str, dict[str, type[Model]]]:
    """Each built-in family registers itself when its module is imported."""
    models = import_module("jaxmodels.models")
    for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        import_module(module.name)
    return _CLASSES


def registered_classes() -> list[type[Model]]:
    by_type = (classes.values() for _, classes in sorted(registered().items()))
    return list(dict.fromkeys(cls for classes in by_type for cls in classes))


def model_class(entries: Mapping[str, Any]) -> type[Model]:
    """The class that the contents of a config.json ask for."""
    kind, names = entries.get("model_type"), entries.get("architectures")
    if not isinstance(kind, str) or kind not in registered():
        # No guess at a typo: the names of quite different families are often a letter apart.
        known = unknown("model_type", kind, sorted(registered()), guess=False)
        raise JaxModelsError(f"{known}, or add your own with jm.register")
    classes = registered()[kind]
    if not names:
        return next(
            (cls for cls in classes.values() if issubclass(cls, CausalLM)),
            next(iter(classes.values())),
        )
    name = str(names[0] if isinstance(names, list) else names)
    if name in classes:
        return classes[name]
    for cls in classes.values():
        if name.lower() in _spellings(cls):
            return cls
    raise JaxModelsError(unknown("the architecture", name, classes))


def class_for_task(model_type: str, task: type[Task]) -> type[Model] | None:
    classes = registered().get(model_type, {}).values()
    return next((cls for cls in classes if type(cls.task) is task), None)


def is_built_in(architecture: Any) -> bool:
    """Whether it is anything but a user's own model class."""
    is_model = isinstance(architecture, type) and issubclass(architecture, Model)
    return not is_model or (is_ours(architecture) and architecture in registered_classes())


def architecture(model: Model) -> str:
    """The name that a checkpoint of `model` has in its `architectures`.

    A subclass that isn't registered takes its parent's, unless it computes something else.
    """
    own = type(model)
    names = {cls: name for name, cls in registered().get(model.config.model_type, {}).items()}
    parent = next((cls for cls in own.__mro__ if cls in names), None)
    if parent is own or (parent and _computes_as(parent, model)):
        return names[parent]
    return own.__name__


def _computes_as(parent: type[Model], model: Model) -> bool:
    """Whether it has the parent's modules and head. It may have more, such as a value head."""
    ours, theirs = (cls(model.config, rngs=None) for cls in (type(model), parent))
    parts = [name for name, part in vars(theirs).items() if isinstance(part, nnx.Module)]

    def structure(model: Model) -> Any:
        return jax.tree.structure([getattr(model, name, None) for name in (*parts, "head")])

    return structure(ours) == structure(theirs) and not overrides_its_call(model)


def file_hint(name: str) -> str | None:
    """How to open a file that isn't a Hugging Face checkpoint, if some family knows."""
    hints = (each for cls in registered_classes() for each in cls.file_hints.items())
    return next((hint for ending, hint in hints if name.endswith(ending)), None)


def _spellings(cls: type[Model]) -> set[str]:
    """Its names for any model type, since related ones borrow them, and their bare endings."""
    names = [n for classes in registered().values() for n, each in classes.items() if each is cls]
    endings = [re.sub(r"^.*?(?=For[A-Z]|Model$)", "", name) for name in names]
    return {name.lower() for name in names + endings}
