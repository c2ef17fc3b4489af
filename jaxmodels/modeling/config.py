"""`jm.Config`: a model's config.json as frozen, checked data.

Every config is checked in the same three steps, as it is made, and one error lists all that is
wrong with it:

1. Each value against its field's type. field_types.py has those types.
2. `derived_values` fills in the fields that follow from others.
3. `problems` finds values that are sound alone but don't go together.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cached_property
from typing import ClassVar, Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.field_types import Activation, Count, NonNegative, Size, field_rules
from jaxmodels.modeling.frozen_json import FrozenJson, frozen
from jaxmodels.modeling.labels import label_entries, label_problems, read_labels

Shapes = Mapping[str, tuple[int, ...]]  # by a checkpoint's own tensor names

DERIVED: Json = None  # the default of a field that `derived_values` fills in

# transformers reads these under our name even where a family has another key, and ours then wins.
# Under our name, any other renamed field is a stray key.
_READ_UNDER_BOTH_NAMES = {
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "num_experts",
}


def fixed(value: Json = DERIVED) -> Json:
    """A field that this family's config.json can't set, since transformers passes over its key."""
    return field(default=value, init=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes that every family has, under transformers' names.

    A family's config is a frozen, keyword-only dataclass that gives these their defaults and adds
    its own fields. Each is read from and written to the key of the same name in config.json,
    unless the class attribute `json_names` maps it to another.
    """

    is_causal: ClassVar[bool] = True
    json_names: ClassVar[Mapping[str, str]] = {}
    tokenizer_class: ClassVar[str | None] = None  # in transformers, for folders that name none

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size = DERIVED  # 4 * hidden_size, unless the family has a default
    num_hidden_layers: Count
    num_attention_heads: Size
    num_key_value_heads: Size = fixed()  # one for each query head
    head_dim: Size = fixed()  # hidden_size // num_attention_heads
    hidden_act: Activation
    max_position_embeddings: Size
    pad_token_id: int | None = None
    initializer_range: NonNegative = 0.02
    tie_word_embeddings: bool = False
    # Entries of config.json that have no field, kept so that saving doesn't lose them.
    extra: Mapping[str, Json] = field(default_factory=FrozenJson, repr=False)
    # The rest of the config.json, if this was its `text_config` and was opened alone.
    composite: Composite | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _assign(self, vars(self) | {"extra": dict(self.extra or {})})
        problems = _complete_and_check(self)
        if problems:
            raise JaxModelsError(f"This {type(self).__name__} isn't valid:", problems)

    def derived_values(self) -> JsonObject:
        """Values for the fields that follow from others. A subclass adds to `super()`'s.

        Each given value has passed its type's check. No derived one is set until this returns.
        """
        values: JsonObject = {}
        if self.intermediate_size is None and type(self).intermediate_size is DERIVED:
            values["intermediate_size"] = 4 * self.hidden_size
        if self.num_key_value_heads is None:
            values["num_key_value_heads"] = self.num_attention_heads
        if self.head_dim is None:
            values["head_dim"] = self.hidden_size // self.num_attention_heads
        return values

    def problems(self) -> Iterator[str]:
        """What is wrong between the fields. A subclass yields from `super()`, and then its own.

        Each value has passed its type's check, and the derived ones are set.
        """
        width, heads = self.hidden_size, self.num_attention_heads
        if heads % self.num_key_value_heads:
            yield (
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        elif width % heads and "head_dim" not in _settable_names(type(self)):
            yield f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads})"

        pad, vocab = self.pad_token_id, self.vocab_size
        if pad is not None and not (is_int(pad, -vocab) and pad < vocab):
            yield f"pad_token_id must be below vocab_size ({vocab}), not {pad!r}"
        if self.extra.get("is_causal", self.is_causal) != self.is_causal:
            yield f"is_causal={self.extra['is_causal']} isn't supported for this family"
        for name, items in _per_layer_values(self).items():
            if len(items) != self.num_hidden_layers:
                yield (
                    f"{name} must have an item for every layer: "
                    f"{self.num_hidden_layers} of them, not {len(items)}"
                )

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json. Keys that no field takes are kept in `extra`."""
        extra = dict(entries)
        values = {}
        for name in _settable_names(cls):
            key = cls.json_names.get(name, name)
            if key in extra:
                values[name] = extra.pop(key)
            if name in _READ_UNDER_BOTH_NAMES and name in extra:
                values[name] = extra.pop(name)

        problems = [f"{name} is missing" for name in _required_names(cls) if name not in values]
        is_dataclass = "__dataclass_fields__" in vars(cls)
        if not is_dataclass and entries.keys() & inspect.get_annotations(cls):
            problems.append(
                f"{cls.__name__} needs @dataclass(frozen=True, kw_only=True) to read it"
            )
        if problems:
            raise JaxModelsError(f"This isn't the config of a {cls.__name__}:", problems)
        return cls(**values, extra=extra)

    def to_dict(self) -> JsonObject:
        """The contents of a config.json that transformers reads as this config."""
        entries = dict(self.extra)
        for name in ("model_type", *_settable_names(type(self))):
            entries[self.json_names.get(name, name)] = getattr(self, name)
        return dict(FrozenJson(entries))  # with lists for tuples, and no NumPy numbers

    def dropout_rate(self, name: str, default: float = 0.0) -> float:
        """A rate from config.json that has no field, since only training uses it."""
        return frozen(self.extra.get(name, default)) or 0.0

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes of a classification head, in order: `id2label` in a config.json."""
        return read_labels(self.extra.get("id2label"), self.extra.get("num_labels", 2))

    @cached_property
    def problem_type(self) -> str | None:
        """Which loss a sequence classifier has. By default, it follows from the labels."""
        return self.extra.get("problem_type")

    @property
    def max_sequence_length(self) -> int:
        """How many tokens its positions can number, before any rotary scaling."""
        return self.max_position_embeddings

    @property
    def load_balancing_weight(self) -> float:
        """For a mixture of experts, how much of its load-balancing loss training adds."""
        return 0.0

    def with_labels(self, labels: Sequence[str], problem_type: str | None) -> Self:
        """The config of this model with a classifier for these classes."""
        problems = label_problems(frozen(labels), problem_type)
        if problems:
            raise JaxModelsError("These labels aren't valid:", problems)
        if "labels" in _settable_names(type(self)):
            values: JsonObject = {"labels": labels, "problem_type": problem_type}
            return replace(self, **values)
        extra = {key: value for key, value in self.extra.items() if key != "num_labels"}
        return replace(self, extra=extra | label_entries(labels) | {"problem_type": problem_type})

    def with_vocab_size(self, size: int) -> Self:
        """The config of this model with another number of tokens."""
        return replace(self, vocab_size=size)

    def with_layers(self, count: int) -> Self:
        """The config of this model's first `count` layers."""
        shortened = {name: items[:count] for name, items in _per_layer_values(self).items()}
        return replace(self, num_hidden_layers=count, **shortened)


def _complete_and_check(config: Config) -> list[str]:
    """Run the three steps that this module's docstring lists, and return every problem."""
    cls = type(config)
    rules = field_rules(cls)
    awaited = [name for name in _derivable_names(cls) if getattr(config, name) is None]
    given = [name for name in _settable_names(cls) if name not in awaited]
    invalid = _type_problems(config, given)
    if any(rules[name].limit is not None for name in invalid):
        return list(invalid.values())  # all else is reckoned from the sizes

    # Defaults stand in for any other invalid values, so that the remaining checks can run.
    _assign(config, {spec.name: _default(spec) for spec in fields(cls) if spec.name in invalid})
    _assign(config, config.derived_values())
    unfilled = _type_problems(config, awaited)
    if unfilled:
        return [*invalid.values(), *unfilled.values()]
    return [*invalid.values(), *config.problems()]


def _type_problems(config: Config, names: Sequence[str]) -> dict[str, str]:
    """By the field's name, what is wrong with each value that its type doesn't allow."""
    rules = field_rules(type(config))
    problems = {}
    for name in names:
        problem = rules[name].problem(name, getattr(config, name)) if name in rules else None
        if problem is None:
            continue
        key = config.json_names.get(name, name)
        problems[name] = problem if key == name else f"{problem} ({key} in config.json)"
    return problems


def _assign(config: Config, values: Mapping[str, Json]) -> None:
    """Set fields of a frozen config while it is being made."""
    vars(config).update({name: frozen(value) for name, value in values.items()})


def _default(spec: Field[Json]) -> Json:
    if spec.default_factory is not MISSING:
        return spec.default_factory()
    return None if spec.default is MISSING else spec.default


def _settable_names(cls: type[Config]) -> list[str]:
    """The fields that the constructor and config.json can set."""
    names = [spec.name for spec in fields(cls) if spec.init]
    return [name for name in names if name not in ("extra", "composite")]


def _required_names(cls: type[Config]) -> list[str]:
    return [spec.name for spec in fields(cls) if spec.default is spec.default_factory is MISSING]


def _derivable_names(cls: type[Config]) -> list[str]:
    """The fields that may be null, to be derived, though a subclass has a default for them."""
    return [
        name
        for name in _settable_names(cls)
        if any(vars(base).get(name, MISSING) is DERIVED for base in cls.__mro__)
    ]


def _per_layer_values(config: Config) -> dict[str, Json]:
    rules = field_rules(type(config))
    return {
        name: getattr(config, name)
        for name in _settable_names(type(config))
        if name in rules and rules[name].is_per_layer and getattr(config, name) is not None
    }
