"""How a family's checkpoints name their tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CheckpointNames:
    """Modules mostly carry transformers' names, so this lists only the exceptions.

    Attributes:
        prefix: Of the bare model within one that has a head. Files may have it or not.
        table: The token table, without the prefix.
        head: The output head, which a tied model doesn't store.
        leftovers: A pattern for buffers that old files hold and nothing needs.
        renames: Patterns in our paths, and what files have in their place. Applied in order.
        old_spellings: Patterns in old files, and what new ones have in their place.
        twins: Tensors with a second name, which wins when both are there and which files of an
            untied model need.
        fresh: For each value of `jm.load`'s `fresh`, a pattern for the paths that it may create.
            Paths that match with the same text are created together or not at all.
        own_dtype: A pattern for tensors that don't follow the model's dtype.
    """

    prefix: str = "model."
    table: str = "embed_tokens.weight"
    head: str = "lm_head.weight"
    leftovers: str = "$^"
    renames: Mapping[str, str] = field(default_factory=dict)
    old_spellings: Mapping[str, str] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)
    fresh: Mapping[str, str] = field(default_factory=dict)
    own_dtype: str = "$^"

    def to_read(self, names: Collection[str]) -> "CheckpointNames":
        """For a family with several layouts, the one that a file with these `names` has."""
        return self

    def to_write(self, config: Any) -> "CheckpointNames":
        return self

    def in_file(self, path: str) -> str:
        return _substitute(self.renames, path)

    def plain(self, name: str) -> str:
        """One spelling for all that a file might call a tensor."""
        return _substitute(self.old_spellings, name.removeprefix(self.prefix))

    def has_own_dtype(self, name: str) -> bool:
        return re.search(self.own_dtype, name) is not None

    def is_leftover(self, name: str) -> bool:
        return re.search(self.leftovers, name) is not None


def _substitute(table: Mapping[str, str], name: str) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name
