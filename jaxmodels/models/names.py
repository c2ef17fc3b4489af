"""How a family's checkpoints name their tensors."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CheckpointNames:
    """Modules carry transformers' names, so this lists only the exceptions."""

    prefix: str  # of the bare model within one that has a head; files may have it or not
    table: str  # the token table, without the prefix
    head: str  # the output head, which a tied model doesn't store
    leftovers: str  # a pattern for buffers that old files hold and nothing needs

    def is_leftover(self, name: str) -> bool:
        return re.search(self.leftovers, name) is not None
