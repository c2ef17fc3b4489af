"""`jm.register`, and which class serves each name in a config.json.

Classes come from three places. Each module in `jaxmodels.models` registers its own. A program
registers its classes as it defines them. And an installed package names a module that does so in
the entry-point group "jaxmodels.families", which is imported once a config asks for a class that
isn't known otherwise.
"""

import difflib
import pkgutil
import re
from collections.abc import Hashable, Mapping
from dataclasses import fields
from functools import cache
from importlib import import_module, metadata
from typing import TypeVar

import jax
from flax import nnx

from jaxmodels.errors import JaxModelsError, Json, unknown
from jaxmodels.layers.user_code import is_ours
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.classifier import DecoderClassifier, classifier_class, classifier_name
from jaxmodels.modeling.composite import TEXT_CONFIG, Composite
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.tasks import Task
from jaxmodels.modeling.user_code.call import overrides_its_call

ENTRY_POINT_GROUP = "jaxmodels.families"
_WRITING_ONE = "To write it yourself and add it with jm.register, see docs/own-model.md"

T = TypeVar("T", bound=type[Model])
Family = dict[str, type[Model]]  # the classes of one model_type, by their names in `architectures`

_FAMILIES: dict[str, Family] = {}  # by model_type
_COMPOSITES: dict[str, Composite] = {}  # likewise
# By a model_type and a flag in its config, the classes that replace its family where that is set.
_VARIANTS: dict[tuple[str, str], Family] = {}


def register(cls: T, *, model_type: str | None = None, architecture: str | None = None) -> T:
    """Make a model class known, so that checkpoints load by name and save under that name.

    It returns the class, and so also serves as a decorator. A `jm.Decoder` also gets a sequence
    classifier, which for "MyModel" is "MyForSequenceClassification".

    Args:
        cls: A model class with a `config_class`, such as a subclass of `jm.CausalLM`.
        model_type: In config.json. By default, that of its `config_class`.
        architecture: In config.json's `architectures`. By default, the name of the class.
    """
    _require_registrable(cls)
    model_type = model_type or getattr(cls.config_class, "model_type", None)
    if not isinstance(model_type, str):
        raise JaxModelsError(
            f"Give {cls.config_class.__name__} a default model_type, as its config.json states it."
        )
    if not is_ours(cls):
        _import_built_in_families()  # so that their names are taken first
    family = _FAMILIES.setdefault(model_type, {})
    name = architecture or cls.__name__

    # A user's class may be replaced, since notebooks run a cell more than once.
    previous = family.get(name)
    if previous is not None and previous is not cls and is_ours(previous):
        raise JaxModelsError(
            f"{name} is built in for model_type {model_type!r}. Give your class another name."
        )
    family[name] = cls
    if issubclass(cls, Decoder):
        _add_classifier(family, classifier_name(name), cls)
    return cls


def register_variant(cls: type[Model], *, model_type: str, architecture: str, flag: str) -> None:
    """For checkpoints that have another class's names, and only a true `flag` to tell them by."""
    _VARIANTS.setdefault((model_type, flag), {})[architecture] = cls


def register_composite(composite: Composite) -> None:
    """Let such checkpoints open with the classes of their language model.

    A class that is registered for the whole, such as one that takes images, comes first.
    """
    _COMPOSITES[composite.model_type] = composite


def _require_registrable(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise JaxModelsError(f"Expected a model class, such as a jm.CausalLM's, not {cls!r:.60}.")
    if cls.config_class is Config:
        raise JaxModelsError(
            f"{cls.__name__} needs a config_class to read its config.json, such as a subclass of "
            "jm.DecoderConfig."
        )


def _add_classifier(family: Family, name: str, decoder: type[Decoder]) -> None:
    """It replaces only one that was derived in this way from a user's earlier decoder."""
    previous = family.get(name)
    if previous is None or (issubclass(previous, DecoderClassifier) and not is_ours(previous)):
        family[name] = classifier_class(decoder)


def registered() -> dict[str, Family]:
    """The classes that are known so far, by model_type."""
    _import_built_in_families()
    return _FAMILIES


def registered_composites() -> dict[str, Composite]:
    _import_built_in_families()
    return _COMPOSITES


def composite_of(entries: Mapping[str, Json]) -> Composite | None:
    """The kind of checkpoint that has this config.json, if it is a composite."""
    return registered_composites().get(str(entries.get("model_type")))


def registered_classes() -> list[type[Model]]:
    families = [family for _, family in sorted(registered().items())]
    families += _VARIANTS.values()
    return list(dict.fromkeys(cls for family in families for cls in family.values()))


@cache
def _import_built_in_families() -> None:
    models = import_module("jaxmodels.models")
    for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}."):
        import_module(module.name)


def _import_installed_families() -> list[str]:
    """Returns a problem for each that fails. One broken package doesn't keep the others out."""
    problems = []
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # another package's code can raise anything
            problems.append(
                f"the entry point {entry_point.name} = {entry_point.value!r} of "
                f"{ENTRY_POINT_GROUP} failed to load: {type(error).__name__}: {error}"
            )
    return problems


def model_class(entries: Mapping[str, Json]) -> type[Model]:
    """The class that the contents of a config.json ask for."""
    try:
        return _known_class(entries)
    except JaxModelsError:
        import_problems = _import_installed_families()
    try:
        return _known_class(entries)
    except JaxModelsError as error:
        if not import_problems:
            raise
        problems = error.problems + import_problems
        raise JaxModelsError("There is no class for this config:", problems) from None


def family_of(config: Config) -> Family:
    """The classes that take this config, or one of its model_type."""
    return _family(config.model_type, vars(config))


def default_class(config: Config) -> type[Model]:
    """The one to build for a config alone."""
    family = family_of(config)
    return _default_class(family) if family else model_class({"model_type": config.model_type})


def _family(model_type: Json, entries: Mapping[str, Json]) -> Family:
    family = registered().get(str(model_type), {})
    for (variant_type, flag), variant in _VARIANTS.items():
        if variant_type == model_type and entries.get(flag):
            return variant
    return family


def classes_for(entries: Mapping[str, Json]) -> Family:
    """All that can open a checkpoint with this config.json."""
    family = _family(entries.get("model_type"), entries)
    composite = composite_of(entries)
    if composite is None:
        return family
    if entries.get("vision_config") is None:  # a class for the whole would have no tower to build
        family = {}
    text_family = registered()[composite.text_entries(entries)["model_type"]]
    return _named_as_the_whole(text_family, composite) | family | text_family


def _named_as_the_whole(text_family: Family, composite: Composite) -> Family:
    """The built-in classes among these. A user's keeps its own name."""
    built_in = {name: cls for name, cls in text_family.items() if is_ours(cls)}
    return {composite.name_of_the_whole(name): cls for name, cls in built_in.items()}


def _known_class(entries: Mapping[str, Json]) -> type[Model]:
    family, architectures = classes_for(entries), entries.get("architectures")
    if not family:
        raise JaxModelsError(_unknown_model_type(entries))
    if not architectures:
        return _default_class(family)
    name = str(architectures[0] if isinstance(architectures, list) else architectures)
    if name in family:
        return family[name]
    for cls in family.values():
        if name.lower() in _spellings(cls):
            return cls
    raise JaxModelsError(f"{unknown('the architecture', name, family)}. {_WRITING_ONE}")


def _unknown_model_type(entries: Mapping[str, Json]) -> str:
    model_type = entries.get("model_type")
    known = sorted({*registered(), *registered_composites()})
    # No guess at a typo: the names of quite different families are often a letter apart.
    problem = unknown("model_type", model_type, known, guess=False)
    if not isinstance(model_type, str):
        return problem
    nearest = _nearest_family(entries)
    return f"{problem}. The nearest family is {nearest}, which is another model. {_WRITING_ONE}"


def _nearest_family(entries: Mapping[str, Json]) -> str:
    """A model_type to start from: one of the same series if there is one, with a like config."""
    text = entries.get(TEXT_CONFIG)
    keys = {*entries, *(text if isinstance(text, Mapping) else ())}
    name = entries["model_type"].lower()

    def nearness(model_type: str) -> tuple[bool, float]:
        config_class = _default_class(registered()[model_type]).config_class
        own_keys = {
            config_class.json_names.get(field.name, field.name)
            for field in fields(config_class)
            if field.init
        }
        shared_keys = len(keys & own_keys) / len(keys | own_keys)
        series = re.split(r"[^a-z]", model_type)[0]
        if not name.startswith(series):
            return False, shared_keys
        return True, shared_keys + difflib.SequenceMatcher(None, name, model_type).ratio()

    return max(sorted(name for name, family in registered().items() if family), key=nearness)


def _default_class(family: Family) -> type[Model]:
    """The family's language model if it has one, and otherwise the class registered first."""
    language_models = [cls for cls in family.values() if issubclass(cls, CausalLM)]
    return language_models[0] if language_models else next(iter(family.values()))


def _spellings(cls: type[Model]) -> set[str]:
    """Its names for any model type, since related ones borrow them, and their bare endings."""
    families = [*registered().values(), *_VARIANTS.values()]
    names = [name for family in families for name in family if family[name] is cls]
    endings = [re.sub(r"^.*?(?=For[A-Z]|Model$)", "", name) for name in names]
    return {name.lower() for name in names + endings}


def class_for_task(model_type: str, task: type[Task]) -> type[Model] | None:
    classes = registered().get(model_type, {}).values()
    return next((cls for cls in classes if type(cls.task) is task), None)


def is_users_class(value: object) -> bool:
    """Whether it is a model class, but none that a built-in family has registered."""
    if not (isinstance(value, type) and issubclass(value, Model)):
        return False
    return not (is_ours(value) and value in registered_classes())


def architecture(model: Model) -> str:
    """The name that a checkpoint of `model` has in its `architectures`.

    A subclass that isn't registered takes its parent's, unless it computes something else.
    """
    cls = type(model)
    family = family_of(model.config)
    names = {member: name for name, member in family.items()}
    if model.config.composite is not None:  # it is saved with the other parts
        whole = _named_as_the_whole(family, model.config.composite)
        names |= {member: name for name, member in whole.items()}
    if cls in names:
        return names[cls]
    parent = next((base for base in cls.__mro__ if base in names), None)
    if parent is not None and _computes_as(parent, model):
        return names[parent]
    return cls.__name__


def _computes_as(parent_class: type[Model], model: Model) -> bool:
    """Whether it has the parent's modules and head. It may have more, such as a value head."""
    child = type(model)(model.config, rngs=None)
    parent = parent_class(model.config, rngs=None)
    names = [name for name, value in vars(parent).items() if isinstance(value, nnx.Module)]

    def structure(model: Model) -> Hashable:
        return jax.tree.structure([getattr(model, name, None) for name in (*names, "head")])

    return structure(child) == structure(parent) and not overrides_its_call(model)


def file_hint(file_name: str) -> str | None:
    """How to open a file that isn't a Hugging Face checkpoint, if some family knows."""
    for cls in registered_classes():
        for ending, hint in cls.file_hints.items():
            if file_name.endswith(ending):
                return hint
    return None
