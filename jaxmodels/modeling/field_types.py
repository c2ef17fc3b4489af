"""The types that say which values a config's field may have, and the check that reads them.

    num_experts: Count = 8
    softcap: Positive | None = None
    layer_types: PerLayer[Literal["conv", "full_attention"]] | None = None

`bool`, `Literal`, the aliases below, and tuples and optionals of those are checked. Any other type,
such as a plain `int`, demands nothing new. So a subclass may restate a field as `vocab_size: int`
to give it a default, and what its base class demands still holds.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Literal, TypeVar, Union, get_args, get_origin

from jaxmodels.errors import Json, is_int, is_number, over_limit, unknown
from jaxmodels.layers.feed_forward import ACTIVATIONS

# Far above real use. Past them, indices overflow or building a model would seem to hang.
MAX_SIZE = 2**31 - 1
MAX_COUNT = 4096


@dataclass(frozen=True)
class Rule:
    """What a value must be. `Annotated[int, Rule(...)]` makes a field type of it."""

    wording: str  # completes "... must be"
    accepts: Callable[[Json], bool]
    limit: int | None = None  # of a size
    choices: Collection[str] = ()  # of a name, so that an error can point at a misspelling
    is_per_layer: bool = False

    def problem(self, name: str, value: Json) -> str | None:
        if self.limit is not None and isinstance(value, int) and value > self.limit:
            return over_limit(name, value, self.limit)
        if self.accepts(value):
            return None
        if self.choices:
            return unknown(name, value, self.choices)
        return f"{name} must be {self.wording}, not {value!r}"


def one_of(choices: Collection[str]) -> Rule:
    def accepts(value: Json) -> bool:
        return isinstance(value, str) and value in choices

    return Rule(" or ".join(choices), accepts, choices=choices)


def _size_up_to(limit: int) -> Rule:
    return Rule("a positive whole number", lambda value: is_int(value, 1), limit=limit)


_FLAG = Rule("true or false", lambda value: isinstance(value, bool))
_PER_LAYER = "one item for every layer"
_Item = TypeVar("_Item")

Size = Annotated[int, _size_up_to(MAX_SIZE)]  # of an axis, a window or a period
Count = Annotated[int, _size_up_to(MAX_COUNT)]  # of modules, such as layers or experts
CountOrZero = Annotated[
    int, Rule("a whole number of at least 0", lambda value: is_int(value, 0), limit=MAX_COUNT)
]
Index = Annotated[int, Rule("a whole number of at least 0", lambda value: is_int(value, 0))]
Positive = Annotated[float, Rule("a positive number", lambda value: is_number(value, 1e-30))]
NonNegative = Annotated[float, Rule("at least 0", lambda value: is_number(value, 0))]
Rate = Annotated[
    float, Rule("at least 0 and below 1", lambda value: is_number(value, 0) and value < 1)
]
Activation = Annotated[str, one_of(ACTIVATIONS)]
Settings = Annotated[Mapping[str, Json], Rule("a dict", lambda value: isinstance(value, Mapping))]
# Its length is checked against `num_hidden_layers`, and `Config.with_layers` shortens it.
PerLayer = Annotated[tuple[_Item, ...], _PER_LAYER]


def field_rules(cls: type) -> dict[str, Rule]:
    """For each field that has one, the rule of the nearest class that states one."""
    rules = {}
    for base in reversed(cls.__mro__):
        for name, annotation in inspect.get_annotations(base).items():
            rule = _rule_of(annotation)
            if rule is not None:
                rules[name] = rule
    return rules


def _rule_of(annotation: object) -> Rule | None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is bool:
        return _FLAG
    if origin is Annotated:
        return _annotated_rule(*arguments)
    if origin is Literal:
        return _literal_rule(arguments)
    if origin is tuple and arguments[1:] == (...,):
        item_rule = _rule_of(arguments[0])
        return None if item_rule is None else _list_of(item_rule)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        rule = _rule_of(arguments[0])
        return None if rule is None else _or_null(rule)
    return None


def _annotated_rule(annotation: object, *notes: object) -> Rule | None:
    stated = [note for note in notes if isinstance(note, Rule)]
    rule = stated[-1] if stated else _rule_of(annotation)
    if _PER_LAYER in notes:
        return replace(rule or _list_of(Rule("anything", lambda _: True)), is_per_layer=True)
    return rule


def _literal_rule(values: tuple[object, ...]) -> Rule:
    names = [value for value in values if isinstance(value, str)]
    if len(names) == len(values):
        return one_of(names)
    return Rule(" or ".join(map(repr, values)), lambda value: value in values)


def _list_of(item_rule: Rule) -> Rule:
    def accepts(value: Json) -> bool:
        if not isinstance(value, tuple):
            return False
        return all(item_rule.problem("an item", item) is None for item in value)

    return Rule(f"a list in which each is {item_rule.wording}", accepts)


def _or_null(rule: Rule) -> Rule:
    return replace(
        rule,
        wording=f"{rule.wording}, or null",
        accepts=lambda value: value is None or rule.accepts(value),
    )
