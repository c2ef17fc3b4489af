"""How a family's checkpoints name their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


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
    """

    prefix: str
    table: str
    head: str
    leftovers: str
    renames: Mapping[str, str] = field(default_factory=dict)
    old_spellings: Mapping[str, str] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)

    def in_file(self, path: str) -> str:
        return _substitute(self.renames, path)

    def plain(self, name: str) -> str:
        """One spelling for all that a file might call a tensor."""
        return _substitute(self.old_spellings, name.removeprefix(self.prefix))

    def is_leftover(self, name: str) -> bool:
        return re.search(self.leftovers, name) is not None


def _substitute(table: Mapping[str, str], name: str) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name
