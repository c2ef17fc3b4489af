"""Where jaxmodels keeps what it can make or fetch again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache) / "jaxmodels"
