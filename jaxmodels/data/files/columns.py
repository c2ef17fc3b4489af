"""Finding a column, however its name is spelled."""

import re
from collections.abc import Sequence
from functools import lru_cache

from jaxmodels.errors import JaxModelsError


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The name as it is given, or else the one that differs only in case and spacing."""
    matches = [name for name in names if name == wanted]
    if not matches:
        matches = [name for name in names if _normalized(name) == _normalized(wanted)]
    if len(matches) > 1:
        raise JaxModelsError(f"has the column {wanted!r} more than once. Rename the others")
    return matches[0] if matches else None


@lru_cache(1024)
def _normalized(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip()).casefold()
