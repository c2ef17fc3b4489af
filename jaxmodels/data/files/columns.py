"""Finding a column, however its name is spelled."""

import re
from collections.abc import Sequence
from functools import lru_cache

from jaxmodels.errors import JaxModelsError


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The name as it is given, or else the one that differs only in case and spacing."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if _plain(name) == _plain(wanted)]
    if len(found) > 1:
        raise JaxModelsError(f"has the column {wanted!r} more than once. Rename the others")
    return found[0] if found else None


@lru_cache(1024)
def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip()).casefold()
