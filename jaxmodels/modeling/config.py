"""What every model's config has in common."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from jaxmodels.errors import JaxModelsError, is_int, is_number, over_limit, require_int, unknown
from jaxmodels.layers.feed_forward import ACTIVATIONS

Shapes = Mapping[str, tuple[int, ...]]  # by a checkpoint's own tensor names


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):  # as NumPy's numbers and arrays have
        raise JaxModelsError(f"A config holds only what JSON can, not a {type(value).__name__}.")
    return value.tolist()


class FrozenJson(Mapping[str, Any]):
    """A JSON object that can't change and can be hashed, as static fields must be."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(entries or {}), sort_keys=True, default=_plain)

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._text)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._text))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __hash__(self) -> int:
        return hash(tuple(self))  # the keys alone, since 1 and 1.0 are equal but spelt differently

    def __repr__(self) -> str:
        return self._text


DERIVED: Any = None  # the default of a size that follows from the others


def fixed(value: Any = DERIVED) -> Any:
    """A field that this family's config.json can't set, since transformers passes over its key."""
    return field(default=value, init=False, repr=False)


_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
# Where a family has its own key for one of these, transformers also reads it under our name, which
# then wins. Under our name, any other renamed field is a stray key.
_READ_UNDER_BOTH_NAMES = {
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "num_experts",
}
MOST_LAYERS = 4096
PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
# Far above real use. Past them, indices overflow or building a model would seem to hang.
_LIMITS = dict.fromkeys([*_SIZES[:-1], "sliding_window"], 2**31 - 1) | {
    "num_hidden_layers": MOST_LAYERS
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes that every family has, under transformers' names.

    A family's config is a frozen, keyword-only dataclass that gives these their defaults and adds
    its own fields. Each is read from and written to the key of the same name in config.json,
    unless the class attribute `json_names` maps it to another.
    """

    is_causal: ClassVar[bool] = True
    json_names: ClassVar[Mapping[str, str]] = {}
    # Whether attention and feed-forward run side by side, and so share one all-reduce.
    parallel_sublayers: ClassVar[bool] = False
    tokenizer_class: ClassVar[str | None] = None  # in transformers, for folders that name none

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int = DERIVED  # 4 * hidden_size, unless the family has a default
    num_hidden_layers: int
    num_attention_heads: int
    # One KV head for each query head, of hidden_size // num_attention_heads channels.
    num_key_value_heads: int = fixed()
    head_dim: int = fixed()
    hidden_act: str
    max_position_embeddings: int
    pad_token_id: int | None = None
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    # Entries of config.json that have no field, kept so that saving doesn't lose them.
    extra: Mapping[str, Any] = field(default_factory=FrozenJson, repr=False)

    def __post_init__(self) -> None:
        values = vars(self)  # the way to set the fields of a frozen instance
        values.update({name: frozen(v) for name, v in values.items()}, extra=FrozenJson(self.extra))
        if large := [
            over_limit(name, values[name], limit)
            for name, limit in _LIMITS.items()
            if isinstance(values.get(name), int) and values[name] > limit
        ]:
            raise JaxModelsError(" ".join(large))
        heads = self.num_attention_heads if is_int(self.num_attention_heads, 1) else 1
        if self.intermediate_size is None and type(self).intermediate_size is None:
            values["intermediate_size"] = 4 * self.hidden_size if is_int(self.hidden_size, 1) else 1
        if self.num_key_value_heads is None:
            values["num_key_value_heads"] = heads
        if self.head_dim is None:
            values["head_dim"] = self.hidden_size // heads if is_int(self.hidden_size, 1) else 2
        if problems := self._problems():
            raise JaxModelsError(f"This {type(self).__name__} isn't valid:", problems)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json. Keys that no field takes are kept in `extra`."""
        rest = dict(entries)
        renamed = cls.json_names.keys() - _READ_UNDER_BOTH_NAMES - {*cls.json_names.values()}
        strays = {name: rest.pop(name) for name in renamed if name in rest}
        rest = {ours: rest.pop(key) for ours, key in cls.json_names.items() if key in rest} | rest
        names = {each.name for each in fields(cls) if each.init} - {"extra"}
        problems = [
            f"{each.name} is missing"
            for each in fields(cls)
            if each.default is each.default_factory is MISSING and each.name not in rest
        ]
        if "__dataclass_fields__" not in vars(cls) and rest.keys() & inspect.get_annotations(cls):
            problems.append(
                f"{cls.__name__} needs @dataclass(frozen=True, kw_only=True) to read it"
            )
        if problems:
            raise JaxModelsError(f"This isn't the config of a {cls.__name__}:", problems)
        return cls(**{name: rest.pop(name) for name in names if name in rest}, extra=rest | strays)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads as this config."""
        names = {each.name for each in fields(self) if each.init} - {"extra"} | {"model_type"}
        own = {self.json_names.get(name, name): getattr(self, name) for name in names}
        return dict(FrozenJson({**self.extra, **own}))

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

    def with_labels(self, labels: Sequence[str], problem_type: str | None) -> Self:
        """The config of this model with a classifier for these classes."""
        if problems := _label_problems(frozen(labels), problem_type):
            raise JaxModelsError("These labels aren't valid:", problems)
        if "labels" in (each.name for each in fields(self)):
            return replace(self, labels=labels, problem_type=problem_type)  # type: ignore[call-arg]
        extra = {key: value for key, value in self.extra.items() if key != "num_labels"}
        return replace(self, extra=extra | label_entries(labels) | {"problem_type": problem_type})

    def label_problems(self) -> list[str]:
        """What is wrong with `labels` and `problem_type`, which only a classifier needs."""
        return _label_problems(self.labels, self.problem_type)

    def with_vocab_size(self, size: int) -> Self:
        """The config of this model with another number of tokens."""
        return replace(self, vocab_size=size)

    def for_tensors(self, shapes: Shapes) -> Self:
        """This config, with whatever only a checkpoint's tensors can tell."""
        return self

    def with_layers(self, count: int) -> Self:
        """The config of this model's first `count` layers."""
        return replace(self, num_hidden_layers=count)

    def with_one_layer(self) -> Self:
        """The same as `with_layers(1)`."""
        return self.with_layers(1)

    def with_adapters(self, adapter_config: Mapping[str, Any]) -> Self:
        """This config with bottleneck adapters, for a family that has them."""
        raise JaxModelsError(f"A {self.model_type} model takes no adapters. Train it with LoRA.")

    def check_against(self, entries: Mapping[str, Any]) -> None:
        """Refuse a config.json of another model type, unless it describes this model."""

    @property
    def max_sequence_length(self) -> int:
        """How many tokens its positions can number, before any rotary scaling."""
        return self.max_position_embeddings

    @property
    def is_portable(self) -> bool:
        """Whether transformers computes the same from a folder with this config."""
        return True

    @property
    def saving_caveat(self) -> str | None:
        """A warning, if transformers would open a saved folder but compute something else."""
        return None

    @property
    def sums_in_a_block(self) -> int:
        """How many all-reduces a tensor-parallel block needs."""
        return 1 if self.parallel_sublayers else 2

    @property
    def scalar_sums_in_a_block(self) -> int:
        """How many more it needs of one number for each token, for norms across split axes."""
        return 0

    @property
    def load_balancing_weight(self) -> float:
        """For a mixture of experts, how much of its load-balancing loss training adds."""
        return 0.0

    @property
    def _bad_sizes(self) -> list[str]:
        return [name for name in _SIZES if not is_int(getattr(self, name), 1)]

    def _problems(self) -> list[str]:
        found = [
            f"{name} must be a positive whole number, not {getattr(self, name)!r}"
            for name in self._bad_sizes
        ]
        for name in (
            n for n in vars(self) if n.endswith(("_eps", "_epsilon", "initializer_range"))
        ):
            if not is_number(value := getattr(self, name), 0):
                found.append(f"{name} must be at least 0, not {value!r}")
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(value := getattr(self, name), bool):
                found.append(f"{name} must be true or false, not {value!r}")
        if not isinstance(self.hidden_act, str) or self.hidden_act not in ACTIVATIONS:
            found.append(unknown("hidden_act", self.hidden_act, ACTIVATIONS))
        if self.extra.get("is_causal", self.is_causal) != self.is_causal:
            found.append(f"is_causal={self.extra['is_causal']} isn't supported for this family")
        if not self._bad_sizes:
            found += self._problems_between_sizes()
        pad, vocab = self.pad_token_id, self.vocab_size
        if pad is not None and is_int(vocab) and not (is_int(pad, -vocab) and pad < vocab):
            found.append(f"pad_token_id must be below vocab_size ({vocab}), not {pad!r}")
        return found

    def _problems_between_sizes(self) -> list[str]:
        """Those that can be looked for only once every size is a number."""
        width, heads, kv_heads = (
            self.hidden_size,
            self.num_attention_heads,
            self.num_key_value_heads,
        )
        if heads % kv_heads:
            return [
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_key_value_heads ({kv_heads})"
            ]
        if width % heads and "head_dim" not in (each.name for each in fields(self) if each.init):
            return [f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads})"]
        return []


def read_labels(id2label: Any, count: Any) -> tuple[str, ...]:
    if not id2label and is_int(count, 1):
        require_int("num_labels", count, 1, limit=2**22)
        return tuple(f"LABEL_{index}" for index in range(count))
    try:
        names = {int(index): str(name) for index, name in id2label.items()}
        return tuple(names[index] for index in range(len(names)))
    except (AttributeError, KeyError, ValueError):
        raise JaxModelsError("id2label must give a name to each id from 0 up") from None


def label_entries(labels: Sequence[str]) -> dict[str, Any]:
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def _label_problems(labels: Any, problem_type: Any) -> list[str]:
    found = []
    if not (isinstance(labels, tuple) and labels and all(isinstance(n, str) for n in labels)):
        found.append(f"labels must be a list of names, not {labels!r}")
    if problem_type not in (None, *PROBLEM_TYPES):
        found.append(unknown("problem_type", problem_type, PROBLEM_TYPES))
    return found


def frozen(value: Any) -> Any:
    """`value` in a form that can be hashed."""
    if isinstance(value, list):
        return tuple(map(frozen, value))
    return FrozenJson(value) if isinstance(value, dict) else value
